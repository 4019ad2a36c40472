// What there is to know about a job, as names and sentences.

import { interruption } from "../answer/progress.js";
import { counted, dotted, duration, number, time } from "../drawing/wording.js";
import { now } from "../server/state.js";

const KINDS = {
  embed: { name: "Embeddings", noun: "input", done: "embedded" },
  rerank: { name: "Reranking", noun: "document", done: "scored" },
};

/** How much it has made, for a row of the list too. */
export function outputOf({ kind, inputs, usage }) {
  if (!inputs) return counted(usage.completion_tokens, "token");
  return `${number(inputs.done)} of ${counted(inputs.total, KINDS[kind].noun)} ${KINDS[kind].done}`;
}

export function factsOf(job) {
  const { prompt_tokens, cached_tokens } = job.usage;
  const attempts = job.attempt_history.map(({ worker, tokens, outcome }) => {
    const facts = [!job.inputs && counted(tokens, "token"), outcome?.replace("_", " ")];
    return outcome ? `${worker}: ${facts.filter(Boolean).join(", ")}` : worker;
  });
  const size = counted(prompt_tokens, "token");
  const cut = job.inputs?.truncated ? `, after cutting ${number(job.inputs.truncated)} short` : "";
  return {
    Status: job.status,
    Waiting: job.status === "queued" && whyItWaits(job),
    Kind: KINDS[job.kind]?.name,
    Progress: job.inputs && outputOf(job),
    Model: job.model,
    Owner: job.owner,
    Priority: job.priority,
    Submitted: time(job.created_at),
    Timings: timingsOf(job.finished_at ? job.timings : untilNow(job)),
    Inputs: job.inputs && size + cut,
    Prompt: !job.inputs && `${size}, ${number(cached_tokens)} of them cached`,
    Attempts: attempts.join("\n"),
    Metadata: Object.keys(job.metadata).length ? JSON.stringify(job.metadata) : "",
    Expires: job.expires_at && time(job.expires_at),
  };
}

function whyItWaits(job) {
  const ahead = job.queue_position - 1;
  const turn = `It waits for a free slot${ahead ? `, behind ${counted(ahead, "job")}` : ""}.`;
  return [interruption(job), job.waiting_reason?.message ?? turn].filter(Boolean).join(" ");
}

/** The server's timings end at a job's latest event, which leaves out the wait that it is in. */
function untilNow({ timings, attempt_history, created_at, started_at, usage }) {
  const since = (moment) => (moment ? Math.max(0, now() - moment) : 0);
  const writing = timings.tokens_per_second && since(created_at + timings.first_token_seconds);
  return {
    ...timings,
    queue_seconds: started_at ? timings.queue_seconds : since(created_at),
    paused_seconds: timings.paused_seconds + since(attempt_history.at(-1)?.finished_at),
    tokens_per_second: writing ? (usage.completion_tokens - 1) / writing : null,
  };
}

function timingsOf(timings) {
  const { queue_seconds, first_token_seconds, paused_seconds, tokens_per_second } = timings;
  return dotted([
    queue_seconds != null && `${duration(queue_seconds)} in the queue`,
    first_token_seconds != null && `first token after ${duration(first_token_seconds)}`,
    paused_seconds > 0 && `paused for ${duration(paused_seconds)}`,
    tokens_per_second != null && `${tokens_per_second.toFixed(1)} tokens/s`,
  ]);
}
