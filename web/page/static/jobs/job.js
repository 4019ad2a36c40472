// One job, live: what it was asked, where it has run, and its text.

import { Answer } from "../answer/answer.js";
import { find, make, write } from "../drawing/elements.js";
import { counted, duration, number, time } from "../drawing/wording.js";
import { explain } from "../server/errors.js";
import { client } from "../server/key.js";
import { poll } from "../server/poll.js";
import { turnsOf } from "./transcript.js";

// How often a job that has ended is looked for, since it may be deleted or expire.
const STILL_THERE_MS = 3000;

const facts = find("#job-facts");
const turns = find("#job-turns");
const cancel = find("#cancel");
const problem = find("#job-error");

export async function showJob(signal, [named]) {
  // A response, a message and a completion are a job under another prefix.
  const jobId = named.replace(/^(resp_|msg_|chatcmpl-|cmpl-)/, "job_");
  const answer = new Answer();
  let hasEnded = false;

  function showOnly(message, ...rest) {
    write(problem, message);
    facts.replaceChildren();
    turns.replaceChildren(...rest);
    cancel.hidden = true;
  }

  function onJob(job) {
    // Answers may come out of order.
    if (hasEnded || signal.aborted) return;
    hasEnded = cancel.hidden = Boolean(job.finished_at);
    if (!facts.hasChildNodes()) answer.element.before(...turnsOf(job).map(drawTurn), label("answer"));
    write(problem, job.error ? `This job failed: ${job.error.message}` : "");
    const rows = Object.entries(factsOf(job)).filter(([, value]) => value);
    facts.replaceChildren(...rows.flatMap(([k, v]) => [make("dt", {}, k), make("dd", {}, v)]));
  }

  write(find("#job h2"), jobId);
  showOnly("", answer.element);
  cancel.addEventListener("click", () => answer.stop(jobId), { signal });
  const isThere = () => client.get(jobId, { retry: false }).catch(throwIfGone);
  try {
    await answer.follow(jobId, { signal, onJob });
    await poll(isThere, STILL_THERE_MS, signal);
  } catch (error) {
    hasEnded = true;
    if (!signal.aborted) showOnly(explain(error));
  }
}

function throwIfGone(error) {
  if (error.status === 404) throw error;
}

const label = (role) => make("h3", { className: "faint" }, role);

function drawTurn({ role, text }) {
  const className = role === "user" ? "turn asked" : "turn";
  return make("div", { className }, label(role), make("div", { className: "text" }, text));
}

function factsOf(job) {
  const { prompt_tokens, cached_tokens } = job.usage;
  const attempts = job.attempt_history.map(({ worker, tokens, outcome }) =>
    outcome ? `${worker}: ${counted(tokens, "token")}, ${outcome.replace("_", " ")}` : worker,
  );
  return {
    Status: job.status,
    Waiting: job.waiting_reason?.message,
    Model: job.model,
    Owner: job.owner,
    Priority: job.priority,
    Submitted: time(job.created_at),
    Timings: timingsOf(job.timings),
    Prompt: `${counted(prompt_tokens, "token")}, ${number(cached_tokens)} of them cached`,
    Attempts: attempts.join("\n"),
    Metadata: Object.keys(job.metadata).length ? JSON.stringify(job.metadata) : "",
    Expires: job.expires_at && time(job.expires_at),
  };
}

function timingsOf(timings) {
  const { queue_seconds, first_token_seconds, paused_seconds, tokens_per_second } = timings;
  return [
    queue_seconds != null && `${duration(queue_seconds)} in the queue`,
    first_token_seconds != null && `first token after ${duration(first_token_seconds)}`,
    paused_seconds > 0 && `paused for ${duration(paused_seconds)}`,
    tokens_per_second != null && `${tokens_per_second.toFixed(1)} tokens/s`,
  ]
    .filter(Boolean)
    .join(" · ");
}
