// One turn of the chat that is shown: the question, and its answer as it is written.

import { Answer } from "../answer/answer.js";
import { outcomeOf } from "../answer/progress.js";
import { make, write } from "../drawing/elements.js";
import { explain } from "../server/errors.js";
import { picture } from "./images.js";
import { changeTurn, end } from "./runs.js";

// The text so far is saved, in case the tab is closed and the job expires before it is opened again.
const SAVE_EVERY_MS = 3000;

export class Turn {
  #answer = null;
  #shown = null; // the run's key, or the answer as JSON
  #following = null;
  #link = make("a", {}, "Open the job");
  #advice = make("p", { className: "advice" });
  #retry = make("button", { type: "button", className: "small" }, "Retry");

  constructor(chatId, { question, images }, onRetry) {
    const asked = make("div", { className: "text asked" }, ...images.map(picture), question);
    this.chatId = chatId;
    this.element = make("div", { className: "exchange" }, asked, this.#advice);
    this.#retry.addEventListener("click", onRetry);
  }

  update({ run, answer }, mayRetry) {
    const wanted = run?.key ?? JSON.stringify(answer);
    if (wanted !== this.#shown) {
      this.#shown = wanted;
      this.close();
      // An answer that ends stays in its elements, with their selection and scrolling.
      if (run || !this.#answer) this.#renewAnswer();
      this.#answer.show(run ? {} : answer);
    }
    if (run) this.#carryOn(run);
    const { jobId, advice = "" } = run ?? answer;
    Object.assign(this.#link, { href: `#/jobs/${jobId}`, hidden: !jobId });
    write(this.#advice, mayRetry ? advice : "");
    this.#retry.hidden = !mayRetry;
  }

  close() {
    this.#following?.abort();
    this.#following = null;
  }

  #renewAnswer() {
    this.#answer?.element.remove();
    this.#answer = new Answer();
    this.#answer.footer.append(this.#retry, this.#link);
    this.#advice.before(this.#answer.element);
  }

  #carryOn(run) {
    if (run.isStopped) this.#answer.stop(run.jobId);
    if (!run.jobId) this.#answer.say(run.note ?? "Sending…");
    else if (!this.#following) this.#follow(run, (this.#following = new AbortController()).signal);
  }

  async #follow({ key, jobId, isOpenEnded }, signal) {
    const answer = this.#answer;
    let saved = "";
    const timer = setInterval(() => {
      const { content, reasoning } = answer.message;
      if (saved === content + reasoning) return;
      saved = content + reasoning;
      changeTurn(this.chatId, key, ({ run }) => (run.message = { content, reasoning }));
    }, SAVE_EVERY_MS);
    try {
      const job = await answer.follow(jobId, { signal });
      await end(this.chatId, key, await outcomeOf(job, { isOpenEnded }));
    } catch (error) {
      if (!signal.aborted) answer.say(explain(error), true);
    } finally {
      clearInterval(timer);
    }
  }
}
