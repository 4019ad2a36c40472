// One job's text as it is written, with a line under it that says how it is going.

import { make, write } from "./elements.js";
import { client } from "./key.js";
import { counted, number } from "./wording.js";

const RATE_OVER_MS = 3000;
const REDRAW_MS = 500;
// Redis lost the last writes, so what is shown is not the job's text any more.
const START_AGAIN = ["log_rewritten", "beyond_log"];

export class Answer {
  #text = make("div", { className: "text" });
  #note = make("span", {});
  #link = make("a", { hidden: true }, "Open the job");
  #arrivals = [];
  element = make(
    "div",
    { className: "answer" },
    this.#text,
    make("p", { className: "faint" }, this.#note, " ", this.#link),
  );

  constructor(text = "", note = "", jobId = null) {
    this.#text.append(text);
    this.say(note);
    if (jobId) this.linkTo(jobId);
  }

  get text() {
    return this.#text.textContent;
  }

  get note() {
    return this.#note.textContent;
  }

  say(note, isError = false) {
    write(this.#note, note);
    this.#note.className = isError ? "error" : "";
  }

  linkTo(jobId) {
    Object.assign(this.#link, { href: `#/jobs/${jobId}`, hidden: false });
  }

  /** Show the job until it ends. `onJob` hears of it whenever its status has changed. */
  async follow(jobId, { signal, onJob = () => {} }) {
    const onRetry = () => this.say("Reconnecting…");
    const read = () => client.get(jobId, { signal, onRetry });
    this.element.setAttribute("aria-busy", true);
    try {
      for (;;) {
        const job = await read();
        write(this.#text, job.text);
        onJob(job);
        if (job.finished_at) return this.say(ending(job), job.status === "failed");
        await this.#stream(job, signal, () => read().then(onJob, () => {})).catch((error) => {
          if (!START_AGAIN.includes(error.code)) throw error;
        });
      }
    } finally {
      this.element.setAttribute("aria-busy", false);
    }
  }

  async #stream(job, signal, onChange) {
    let { status, queue_position: position, last_event_id: tokens } = job;
    let isCut = false;
    const redraw = () => this.say(isCut ? "Reconnecting…" : this.#going(status, position, tokens));
    const timer = setInterval(redraw, REDRAW_MS);
    try {
      for await (const event of client.stream(job, { after: tokens, signal })) {
        isCut = event.event === "reconnecting";
        if (event.event === "status") {
          if (event.status && event.status !== status) onChange();
          ({ status, queue_position: position } = event);
        } else if (event.event === "token") {
          this.#text.append(event.text);
          this.#arrivals.push(performance.now());
          tokens = event.id;
        }
        if (event.event !== "token") redraw();
      }
    } finally {
      clearInterval(timer);
    }
  }

  #going(status, position, tokens) {
    if (!status) return "Waiting for Redis…";
    if (status === "queued") return `Queued, position ${number(position)}`;
    const now = performance.now();
    const recent = (this.#arrivals = this.#arrivals.filter((at) => now - at < RATE_OVER_MS));
    const rate = recent.length > 1 ? (1000 * (recent.length - 1)) / (now - recent[0] + 1) : 0;
    return tokens ? `${counted(tokens, "token")} · ${rate.toFixed(1)} tokens/s` : "Reading…";
  }
}

function ending(job) {
  if (job.error) return `Failed: ${job.error.message}`;
  const tokens = job.usage.completion_tokens;
  const seconds = job.started_at ? job.finished_at - job.started_at : 0;
  return [
    { cancelled: "Stopped", length: "Reached the token limit" }[job.finish_reason] ?? "Done",
    counted(tokens, "token"),
    ...(seconds > 0 ? [`${(tokens / seconds).toFixed(1)} tokens/s`] : []),
    ...(job.attempts > 1 ? [`${job.attempts} attempts`] : []),
  ].join(" · ");
}
