// Getting each turn its answer, whether or not its chat is shown. A run is saved before it is sent,
// so any tab can carry it on, and its key makes it one job however many do.
//
// A run is {key, isOpenEnded}, with its `body` and later its `jobId`. It may have `isStopped`, a
// `note` on why it is still being sent, and the `message` so far.

import { newIdempotencyKey } from "../../client.js";
import { outcomeOf } from "../answer/progress.js";
import { explain } from "../server/errors.js";
import { client } from "../server/key.js";
import { persist, sleep } from "../server/poll.js";
import { change, chats, loaded, onChange } from "./history.js";
import { withImagesInline } from "./request.js";

const RESEND_MS = 1000;
const LOOK_IN_MS = 3000;
const UPLOAD_MS = 60_000;
const EXPIRED = "The rest is lost: its job expired or was deleted before this browser read it.";

const attended = new Set(); // the keys of the runs that this tab has taken up

const turnOf = (chat, key) => chat?.turns.find(({ run }) => run?.key === key);
const runOf = (chatId, key) => turnOf(chats.get(chatId), key)?.run;

/** Edit the turn that has this run, unless the run is over. */
export function changeTurn(chatId, key, edit) {
  return change(chatId, (chat) => turnOf(chat, key) && edit(turnOf(chat, key), chat));
}

/** Have a turn answered, a new one or again. If the server refuses, this returns why. */
export async function start(chatId, { id, question, images }, body, options) {
  const [key, usedAt, isOpenEnded] = [newIdempotencyKey(), Date.now(), !body.max_tokens];
  attended.add(key);
  await change(chatId, (chat) => {
    if (!chat.turns.some((turn) => turn.id === id)) chat.turns.push({ id, question, images });
    chat.turns.find((turn) => turn.id === id).run ??= { key, body, isOpenEnded };
    Object.assign(chat, { usedAt, options });
  });
  return attend(chatId, key, false);
}

async function attend(chatId, key, mayHaveJob) {
  try {
    if (runOf(chatId, key)?.body) await submit(chatId, key, mayHaveJob);
  } catch (error) {
    const refusal = { note: explain(error), isError: true, isRefused: true };
    await changeTurn(chatId, key, (turn) => ((turn.answer ??= refusal), delete turn.run));
    return error;
  }
  collect(chatId, key);
}

/** A request that may have made a job is sent until it is answered, so the job can be cancelled. */
async function submit(chatId, key, mayHaveJob) {
  const body = await withImagesInline(runOf(chatId, key).body);
  const how = { idempotencyKey: key, retry: false, stallMs: UPLOAD_MS };
  for (let said; ; await sleep(RESEND_MS)) {
    try {
      return await accept(chatId, key, await client.submit(body, how));
    } catch (error) {
      mayHaveJob ||= error.status !== 429 && error.code !== "no_model";
      const isGivenUp = !runOf(chatId, key) || runOf(chatId, key).isStopped;
      if (isGivenUp && !mayHaveJob) throw Object.assign(error, { isGivenUp });
      if (!error.mayPass && error.status !== 500) throw error;
      const note = `${explain(error)} Trying again…`;
      if (note !== said) await changeTurn(chatId, key, ({ run }) => (run.note = note));
      said = note;
    }
  }
}

async function accept(chatId, key, job) {
  await changeTurn(chatId, key, ({ run }, chat) => {
    chat.jobIds = [...new Set([...chat.jobIds, job.id])];
    chat.options = { ...chat.options, model: chat.options.model || job.model };
    run.jobId = job.id;
    delete run.body;
  });
  if (!chats.get(chatId)?.jobIds.includes(job.id)) eraseJob(job.id);
}

/** It goes on in a hidden tab too, since a job expires some time after its end. */
async function collect(chatId, key) {
  for (let run; (run = runOf(chatId, key)); await sleep(LOOK_IN_MS)) {
    try {
      const job = await (run.isStopped ? client.cancel(run.jobId) : client.get(run.jobId));
      if (job.finished_at) await end(chatId, key, await outcomeOf(job, run));
    } catch ({ code }) {
      if (code === "job_not_found") await end(chatId, key, { note: EXPIRED, isError: true });
    }
  }
}

/** A retry that fails, or is stopped before its first word, leaves the answer that there was. */
export function end(chatId, key, outcome) {
  return changeTurn(chatId, key, (turn) => {
    const { jobId, message } = turn.run;
    const fresh = { jobId, message, ...outcome };
    const isWorse = turn.answer?.message?.content && (fresh.isError || !fresh.message?.content);
    const advice = `This is the earlier answer, since the retry gave none. (${fresh.note})`;
    turn.answer = isWorse ? { ...turn.answer, advice } : fresh;
    delete turn.run;
  });
}

export async function deleteChat(chatId) {
  const { jobIds } = chats.get(chatId);
  await change(chatId, (chat) => (chat.turns = []));
  for (const jobId of jobIds.toReversed()) await eraseJob(jobId);
}

/** That also cancels it. One that has expired is refused. */
function eraseJob(jobId) {
  return persist(() => client.request(`/v1/jobs/${jobId}`, { method: "DELETE" })).catch(() => {});
}

/** The tab that made a run gets a moment to send it alone. */
function adoptRuns() {
  for (const { id, turns } of chats.values()) {
    for (const { run } of turns.filter(({ run }) => run && !attended.has(run.key))) {
      attended.add(run.key);
      sleep(run.body ? LOOK_IN_MS : 0).then(() => attend(id, run.key, true));
    }
  }
}

onChange(adoptRuns);
loaded.then(adoptRuns);
