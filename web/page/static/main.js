// The page's start: which view the address names, and the figures beside every view.

import { Chart } from "./chart.js";
import { offerModels, showChat } from "./chat.js";
import { badge, find } from "./elements.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { askForKey, client } from "./key.js";
import { poll } from "./poll.js";
import { number } from "./wording.js";
import { drawWorkers } from "./workers.js";

const VIEWS = { chat: showChat, jobs: showJobs, job: showJob };
const HEALTH = { ok: "Ready", degraded: "A model has no worker", no_worker: "No worker" };

const throughput = new Chart(find("#throughput"));
const queue = new Chart(find("#queue"));
let leaving = null;
let before = null;

function route() {
  const [, section, jobId] = location.hash.split("/");
  const view = section !== "jobs" ? "chat" : jobId ? "job" : "jobs";
  // A browser has six connections for a server, so a view that is left gives its own back.
  leaving?.abort();
  leaving = new AbortController();
  for (const name in VIEWS) find(`#${name}`).hidden = name !== view;
  find("#to-chat").ariaCurrent = view === "chat" ? "page" : null;
  find("#to-jobs").ariaCurrent = view === "chat" ? null : "page";
  find(`#${view} h2`)?.focus({ preventScroll: true });
  VIEWS[view](leaving.signal, jobId);
}

async function look() {
  const ask = (path) => client.request(path, { retry: false });
  try {
    const [status, workers] = await Promise.all([ask("/v1/status"), ask("/v1/workers")]);
    badge(find("#health"), status.status, HEALTH[status.status]);
    offerModels(status.models);
    drawWorkers(workers.data, status.missing_workers);
    drawCharts(status);
  } catch (error) {
    const known = { 0: "The API is not answering", 401: "A key is needed" };
    badge(find("#health"), "away", known[error.status] ?? error.message);
    if (error.status === 401) askForKey(error);
  }
}

function drawCharts({ time, queued, models }) {
  const tokens = models.reduce((sum, model) => sum + model.completion_tokens, 0);
  if (before && time > before.time) {
    throughput.add(time, Math.max(0, tokens - before.tokens) / (time - before.time));
  }
  before = { time, tokens };
  const queues = models.flatMap((model) => Object.values(model.queues));
  const oldest = Math.max(0, ...queues.map((each) => each.oldest_wait_seconds));
  queue.add(time, queued, queued ? ` · oldest ${number(oldest)} s` : "");
}

addEventListener("hashchange", route);
route();
poll(look, 1000);
