// One job's answer as it is written, with a line under it that says how it is going.

import { make, write } from "../drawing/elements.js";
import { counted, number } from "../drawing/wording.js";
import { client } from "../server/key.js";
import { persist, sleep } from "../server/poll.js";
import { streamingTurn } from "../server/tabs.js";
import { Reply } from "./reply.js";

const RATE_OVER_MS = 3000;
const REDRAW_MS = 500;
const LOOK_IN_MS = 1000;
// Redis lost the last writes, so what is shown is not the job's text any more.
const START_AGAIN = ["log_rewritten", "beyond_log"];

export class Answer {
  #reply = new Reply();
  #note = make("span", {});
  #link = make("a", { hidden: true }, "Open the job");
  #arrivals = [];
  #tokens = 0;
  #state = {}; // the fields of the last status event
  #isCut = false;
  isStopping = false;
  #footer = make("p", { className: "faint" }, this.#note, " ", this.#link);
  element = make("div", { className: "answer" }, this.#reply.element, this.#footer);

  constructor({ text, reasoning, isPlain = false, note = "", jobId } = {}) {
    this.#reply.set({ content: text, reasoning }, isPlain);
    this.say(note);
    if (jobId) this.linkTo(jobId);
  }

  /** What the constructor needs to show it again. */
  get outcome() {
    const { content, reasoning } = this.#reply.message;
    return { text: content, reasoning, note: this.#note.textContent };
  }

  say(note, isError = false) {
    write(this.#note, this.isStopping ? "Stopping…" : note);
    this.#note.className = isError ? "error" : "";
  }

  linkTo(jobId) {
    Object.assign(this.#link, { href: `#/jobs/${jobId}`, hidden: false });
  }

  /** Cancel the job, however many tries that takes. */
  stop(jobId) {
    this.isStopping = true;
    this.say("");
    // Whatever refuses a cancel also ends `follow`, which says why.
    if (jobId) persist(() => client.cancel(jobId)).catch(() => {});
  }

  /** Show the job until it ends. `onJob` hears of it whenever its status may have changed. */
  async follow(jobId, { signal, onJob = () => {} }) {
    const onRetry = () => this.#redraw({}, true);
    const read = () => persist(() => client.get(jobId, { signal, onRetry }), onRetry);
    const timer = setInterval(() => this.#isBusy && this.#redraw(), REDRAW_MS);
    this.element.ariaBusy = true;
    try {
      for (;;) {
        const job = await read();
        onJob(job);
        if (job.finished_at) return this.#finish(job);
        if (!this.#tokens) this.#reply.set({}, isContinuation(job));
        const { status, queue_position, prompt_progress } = job;
        this.#redraw({ status, queue_position, prompt_progress }, false);
        await this.#stream(job, signal, () => read().then(onJob, () => {}));
        if (streamingTurn().aborted) await whileUnseen(signal);
      }
    } finally {
      clearInterval(timer);
      this.isStopping = false;
      this.element.ariaBusy = false;
    }
  }

  get #isBusy() {
    return this.#isCut || "status" in this.#state;
  }

  /** Follow the stream while this tab may. Otherwise read only what the job has now. */
  async #stream(job, outer, onChange) {
    const isOurs = !streamingTurn().aborted;
    if (!isOurs && this.#tokens === job.last_event_id) return;
    const signal = isOurs ? AbortSignal.any([outer, streamingTurn()]) : outer;
    try {
      for await (const event of client.stream(job, { after: this.#tokens, deltas: true, signal })) {
        if (event.event === "token") {
          this.#take(event, job.last_event_id);
          if (!isOurs && event.id >= job.last_event_id) return;
        } else if (event.event === "status") {
          if (event.status && event.status !== this.#state.status) onChange();
          this.#redraw(event, false);
        } else if (event.event === "reconnecting") {
          this.#redraw({}, true);
        }
      }
    } catch (error) {
      outer.throwIfAborted();
      if (START_AGAIN.includes(error.code)) this.#tokens = 0;
      else if (error.status >= 500) await sleep(LOOK_IN_MS);
      else if (!signal.aborted) throw error;
    }
  }

  /** What the job had written before it was followed appears at once, and is no part of the rate. */
  #take(token, written) {
    this.#reply.add(token.delta);
    this.#tokens = token.id;
    this.#isCut = false;
    if (token.id >= written) this.#reply.drawSoon();
    if (token.id > written) this.#arrivals.push(performance.now());
  }

  #finish(job) {
    this.isStopping = false;
    this.#reply.set(job.message ?? { content: job.text }, isContinuation(job));
    this.say(ending(job), job.status === "failed");
  }

  #redraw(state = {}, isCut = this.#isCut) {
    Object.assign(this.#state, state);
    this.#isCut = isCut;
    this.say(isCut ? "Reconnecting…" : this.#going());
  }

  #going() {
    const { status, queue_position, prompt_progress } = this.#state;
    if (!status) return "Waiting for the server's storage…";
    if (status === "queued") return `Queued, position ${number(queue_position)}`;
    if (!this.#tokens) return prompt_progress ? `Reading… ${share(prompt_progress)}` : "Reading…";
    const now = performance.now();
    const recent = (this.#arrivals = this.#arrivals.filter((at) => now - at < RATE_OVER_MS));
    const rate = recent.length > 1 ? (1000 * (recent.length - 1)) / (now - recent[0] + 1) : 0;
    const pace = streamingTurn().aborted ? "" : ` · ${rate.toFixed(1)} tokens/s`;
    return counted(this.#tokens, "token") + pace;
  }
}

const share = ({ processed, total }) => `${number((100 * processed) / total)}%`;

const isContinuation = ({ request }) => "prompt" in request || "text_input" in request;

async function whileUnseen(signal) {
  do await sleep(LOOK_IN_MS);
  while (document.hidden && !signal.aborted);
}

function ending(job) {
  if (job.error) return `Failed: ${job.error.message}`;
  const tokens = job.usage.completion_tokens;
  const rate = job.timings.tokens_per_second;
  return [
    { cancelled: "Stopped", length: "Reached the token limit" }[job.finish_reason] ?? "Done",
    counted(tokens, "token"),
    ...(rate ? [`${rate.toFixed(1)} tokens/s`] : []),
    ...(job.attempts > 1 ? [`${job.attempts} attempts`] : []),
    ...(job.dropped_turns ? [`${counted(job.dropped_turns, "old turn")} left out`] : []),
  ].join(" · ");
}
