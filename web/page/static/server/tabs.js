// Which tab may hold streams open. Over HTTP/1.1 a browser has six connections for a server, so
// only the tab that was used last streams, and the others look in now and then.

const channel = new BroadcastChannel("tokenspool.streaming");
let turn = new AbortController();
let claimedAt = 0;

/** It aborts when another tab takes over, and is aborted while another has. */
export const streamingTurn = () => turn.signal;

function claimStreaming() {
  if (turn.signal.aborted) turn = new AbortController();
  channel.postMessage((claimedAt = Date.now() + Math.random()));
}

channel.addEventListener("message", ({ data }) => data > claimedAt && turn.abort());
for (const use of ["focus", "pointerdown", "keydown"]) addEventListener(use, claimStreaming);
if (document.hidden) turn.abort();
else claimStreaming();
