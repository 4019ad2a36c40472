// One job, live: what it was asked, where it has run, and its text.

import { Answer } from "../answer/answer.js";
import { outcomeOf } from "../answer/progress.js";
import { find, make, patch, write } from "../drawing/elements.js";
import { explain } from "../server/errors.js";
import { client } from "../server/key.js";
import { poll } from "../server/poll.js";
import { factsOf } from "./facts.js";
import { turnsOf } from "./transcript.js";

// How often a job that has ended is looked for, since it may be deleted or expire.
const STILL_THERE_MS = 3000;
const IN_BATCH = "This line of a batch has ended, and its result is now with ";

const turns = find("#job-turns");
const cancel = find("#cancel");
const problem = find("#job-error");

/** The address may name the job's batch, since a line's job is erased as soon as it ends. */
export async function showJob(signal, [named], query) {
  // A response, a message and a completion are a job under another prefix.
  const jobId = named.replace(/^(resp_|msg_|chatcmpl-|cmpl-)/, "job_");
  const answer = new Answer();
  let batchId = query.get("batch");
  let hasEnded = false;

  function onJob(job) {
    // Answers may come out of order.
    if (hasEnded || signal.aborted) return;
    hasEnded = cancel.hidden = Boolean(job.finished_at);
    batchId = job.batch_id;
    if (!find(".turn", turns)) turns.prepend(...turnsOf(job).map(drawTurn));
    for (const each of [answer.element, heading]) each.hidden = job.kind !== "generate";
    write(problem, job.error ? `This job failed: ${job.error.message}` : "");
    drawFacts({ ...factsOf(job), Batch: batchId && batchLink(batchId, batchId) });
  }

  const heading = label("answer");
  write(find("#job h2"), jobId);
  showOnly("", heading, answer.element);
  answer.say("");
  cancel.addEventListener("click", () => answer.stop(jobId), { signal });
  try {
    answer.show(await outcomeOf(await answer.follow(jobId, { signal, onJob })));
    await whileThere(`/v1/jobs/${encodeURIComponent(jobId)}`, signal);
  } catch (error) {
    hasEnded = true;
    if (signal.aborted) return;
    if (error.code !== "job_not_found" || !batchId) return showOnly(explain(error));
    cancel.hidden = true;
    heading.hidden = !answer.message.content;
    answer.say("");
    drawFacts({ Status: make("span", {}, IN_BATCH, batchLink(batchId, "its batch"), ".") });
    const path = `/v1/batches/${encodeURIComponent(batchId)}`;
    await whileThere(path, signal).catch(() => showOnly(explain(error)));
  }
}

/** It throws once the server has no such thing. */
function whileThere(path, signal) {
  const look = () =>
    client.request(path, { retry: false, signal }).catch((error) => {
      if (error.status === 404) throw error;
    });
  return poll(look, STILL_THERE_MS, signal);
}

function showOnly(message, ...rest) {
  write(problem, message);
  drawFacts({});
  turns.replaceChildren(...rest);
  cancel.hidden = true;
}

function drawFacts(facts) {
  const rows = Object.entries(facts).filter(([, value]) => value);
  const cells = rows.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]);
  patch(find("#job-facts"), make("dl", { id: "job-facts" }, ...cells));
}

const batchLink = (id, text) => make("a", { href: `#/batches/${encodeURIComponent(id)}` }, text);

const label = (role) => make("h3", { className: "faint" }, role);

function drawTurn({ role, text }) {
  const className = role === "user" ? "turn asked" : "turn";
  return make("div", { className }, label(role), make("div", { className: "text" }, text));
}
