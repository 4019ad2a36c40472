// One job's answer as it is written, with a line under it that says how it is going.

import { copyButton } from "../drawing/copy.js";
import { make, write } from "../drawing/elements.js";
import { counted, number } from "../drawing/wording.js";
import { client } from "../server/key.js";
import { persist, poll, sleep } from "../server/poll.js";
import { streamingTurn } from "../server/tabs.js";
import { interruption, isContinuation } from "./progress.js";
import { Reply } from "./reply.js";

const RATE_OVER_MS = 3000;
const REDRAW_MS = 500;
const LOOK_IN_MS = 1000;
// Redis lost the last writes, so what is shown is not the job's text any more.
const START_AGAIN = ["log_rewritten", "beyond_log"];

export class Answer {
  #reply = new Reply();
  #note = make("span", {});
  #arrivals = [];
  #tokens = 0;
  #job = null; // as it was last read
  #state = {}; // the fields of the last status event
  #isCut = false;
  isStopping = false;
  #copy = copyButton("Copy answer", () => this.message.content);
  footer = make("p", { className: "faint row" }, this.#note, this.#copy);
  element = make("div", { className: "answer" }, this.#reply.element, this.footer);

  get message() {
    return this.#reply.message;
  }

  /** Show what `outcomeOf` makes of a job that has ended. */
  show({ message = {}, isPlain = false, note = "", isError = false }) {
    this.isStopping = false;
    this.#reply.set(message, isPlain);
    this.say(note, isError);
  }

  say(note, isError = false) {
    write(this.#note, this.isStopping ? "Stopping…" : note);
    this.#note.className = isError ? "error" : "";
    this.#copy.hidden = !this.message.content;
  }

  /** Cancel the job, however many tries that takes. */
  stop(jobId) {
    this.isStopping = true;
    this.say("");
    // Whatever refuses a cancel also ends `follow`.
    if (jobId) persist(() => client.cancel(jobId)).catch(() => {});
  }

  /** Show the job until it ends, and return it. `onJob` hears of it about once a second. */
  async follow(jobId, { signal: outer, onJob }) {
    const following = new AbortController();
    const signal = AbortSignal.any([outer, following.signal]);
    const onRetry = () => this.#redraw({}, true);
    const hear = (job) => (onJob?.(job), (this.#job = job));
    const glance = () => client.get(jobId, { signal, retry: false }).then(hear, () => {});
    const timer = setInterval(() => this.#isBusy && !signal.aborted && this.#redraw(), REDRAW_MS);
    // A stream tells neither why a job waits nor its timings. A tab without one reads the job below.
    const isWanted = () => this.#job && (onJob || this.#state.status === "queued");
    poll(() => isWanted() && !streamingTurn().aborted && glance(), LOOK_IN_MS, signal);
    this.element.ariaBusy = true;
    try {
      for (;;) {
        const job = hear(await persist(() => client.get(jobId, { signal, onRetry }), onRetry));
        if (job.finished_at) return job;
        if (!this.#tokens) this.#reply.set({}, isContinuation(job));
        const { status, queue_position, prompt_progress } = job;
        this.#redraw({ status, queue_position, prompt_progress }, false);
        await this.#stream(job, signal, glance);
        if (streamingTurn().aborted) await whileUnseen(signal);
      }
    } finally {
      following.abort();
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
        } else if (event.event === "end") {
          this.#reply.add(event.delta);
          this.#reply.drawSoon();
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

  #redraw(state = {}, isCut = this.#isCut) {
    Object.assign(this.#state, state);
    this.#isCut = isCut;
    this.say(isCut ? "Reconnecting…" : this.#going());
  }

  #going() {
    const { status, queue_position, prompt_progress } = this.#state;
    if (!status) return "Waiting for the server's storage…";
    if (status === "queued") {
      const place = [`Queued, position ${number(queue_position)}`, interruption(this.#job)];
      return this.#job.waiting_reason?.message ?? place.filter(Boolean).join(". ");
    }
    if (!this.#tokens) return prompt_progress ? `Reading… ${share(prompt_progress)}` : "Reading…";
    const now = performance.now();
    const recent = (this.#arrivals = this.#arrivals.filter((at) => now - at < RATE_OVER_MS));
    const rate = recent.length > 1 ? (1000 * (recent.length - 1)) / (now - recent[0] + 1) : 0;
    const pace = streamingTurn().aborted ? "" : ` · ${rate.toFixed(1)} tokens/s`;
    return counted(this.#tokens, "token") + pace;
  }
}

const share = ({ processed, total }) => `${number((100 * processed) / total)}%`;

async function whileUnseen(signal) {
  do await sleep(LOOK_IN_MS);
  while (document.hidden && !signal.aborted);
}
