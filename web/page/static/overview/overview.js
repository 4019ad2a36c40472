// The figures beside every view. When the server does not answer, they are marked as old.

import { badge, find, write } from "../drawing/elements.js";
import { number, time } from "../drawing/wording.js";
import { explain } from "../server/errors.js";
import { askForKey, client } from "../server/key.js";
import { poll } from "../server/poll.js";
import { hindranceOf, remember, stateOf } from "../server/state.js";
import { Chart } from "./chart.js";
import { drawModels, drawWorkers } from "./workers.js";

const PATHS = ["/v1/status", "/v1/workers", "/v1/models?all=true"];
const SILENT = "The server is not answering";
// Over a longer time, as in a hidden tab, one rate would say little.
const MAX_SECONDS_BETWEEN_LOOKS = 15;
const PATIENCE_MS = 10_000;

const throughput = new Chart(find("#throughput"));
const queue = new Chart(find("#queue"));
let before = null;
let seenAt = null;

export const watchOverview = () => poll(look, 1000);

async function look() {
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const ask = (path) => client.request(path, { retry: false, signal });
  try {
    const [status, workers, models] = await Promise.all(PATHS.map(ask));
    remember(models.data, status.time);
    badge(find("#health"), ...healthOf(status, models.data));
    drawModels(models.data, workers.data);
    drawWorkers(workers.data, status.missing_workers);
    drawCharts(status);
    seenAt = Date.now() / 1000;
    markAsOld(false);
  } catch (error) {
    const known = { 0: SILENT, 401: "A key is needed", 502: SILENT, 504: SILENT };
    badge(find("#health"), "away", known[error.status ?? 0] ?? explain(error));
    before = null;
    markAsOld(Boolean(seenAt));
    if (error.status === 401) askForKey(error);
  }
}

/** The server's own status stays "ok" until a job waits for the model that has no worker. */
function healthOf({ status }, models) {
  const inState = (...states) => models.filter((model) => states.includes(stateOf(model)));
  const said = (model) => `${model.id.split("/").at(-1)} ${hindranceOf(model)}`;
  const [coming] = inState("loading", "downloading");
  const [away, ...more] = inState("no worker", "failed");
  if (status === "no_worker" && coming) return [status, said(coming)];
  if (!away) return [status, status === "no_worker" ? "No worker" : "Ready"];
  return ["degraded", said(away) + (more.length ? ` (and ${more.length} more)` : "")];
}

function markAsOld(isOld) {
  document.body.classList.toggle("away", isOld);
  write(find("#old"), isOld ? `Out of date: this is how things stood at ${time(seenAt)}.` : "");
}

function drawCharts({ time, queued, models }) {
  const tokens = models.reduce((sum, model) => sum + model.completion_tokens, 0);
  if (!before || time - before.time > MAX_SECONDS_BETWEEN_LOOKS) {
    for (const chart of [throughput, queue]) chart.leaveGap();
  } else if (time > before.time) {
    throughput.add(time, Math.max(0, tokens - before.tokens) / (time - before.time));
  }
  before = { time, tokens };
  const queues = models.flatMap((model) => Object.values(model.queues));
  const oldest = Math.max(0, ...queues.map((each) => each.oldest_wait_seconds));
  queue.add(time, queued, queued ? ` · oldest ${number(oldest)} s` : "");
}
