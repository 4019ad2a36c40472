// In words: why a job waits, and how it ended.

import { counted, dotted, number } from "../drawing/wording.js";
import { client } from "../server/key.js";

// By the outcome of its last attempt.
const INTERRUPTIONS = {
  preempted: "It gave its slot to a more urgent job, or to another key's turn.",
  outgrown: "It moves to a worker with a longer context.",
  released: "Its worker was stopped.",
  worker_failed: "Its worker failed.",
  worker_lost: "Its worker was lost.",
};

export const interruption = (job) => INTERRUPTIONS[job.attempt_history.at(-1)?.outcome];

export const isContinuation = ({ request }) => "prompt" in request || "text_input" in request;

/**
 * All that is shown of a job that has ended. `advice` is for the person who chats. A request that is
 * open-ended named no max_tokens, so the job's own came from the context or the key's budget.
 */
export async function outcomeOf(job, { isOpenEnded = false } = {}) {
  const { content, reasoning, tool_calls } = job.message ?? { content: job.text };
  const [ending, advice] = await endingOf(job, isOpenEnded);
  const rate = job.timings.tokens_per_second;
  const facts = [
    counted(job.usage.completion_tokens, "token"),
    rate && `${rate.toFixed(1)} tokens/s`,
    job.attempts > 1 && `${job.attempts} attempts`,
    job.dropped_turns && `${counted(job.dropped_turns, "old turn")} left out`,
  ];
  const note = dotted([ending, ...(job.error ? [] : facts)]);
  const message = { content, reasoning, tool_calls };
  return { message, isPlain: isContinuation(job), note, advice, isError: Boolean(job.error) };
}

async function endingOf({ error, finish_reason, model, request, usage }, isOpenEnded) {
  if (error) return [`Failed: ${error.message}`];
  if (finish_reason !== "length") return [finish_reason === "cancelled" ? "Stopped" : "Done"];
  const path = `/v1/models/${encodeURIComponent(model)}`;
  const known = await client.request(path, { retry: false }).catch(() => null);
  if (!known) return ["Cut off at a limit on its length"];
  if (usage.prompt_tokens + usage.completion_tokens >= known.max_model_len) {
    return [
      `Cut off: the model's context of ${number(known.max_model_len)} tokens is full`,
      "Start a new chat, or choose a model with a longer context.",
    ];
  }
  if (isOpenEnded || usage.completion_tokens < request.max_tokens) {
    return [
      "Cut off: the key ran out of storage, or of today's tokens",
      "Whoever runs the server can raise the key's limits.",
    ];
  }
  return ["Cut off at Max tokens", "Raise or empty Max tokens under Options, and press Retry."];
}
