// What a model wrote: its reasoning folded away, its text, and its tool calls.

import { make, write } from "../drawing/elements.js";
import { drawMarkdown } from "./markdown.js";

export class Reply {
  #reasoning = make("div", { className: "text faint" });
  #fold = make("details", { hidden: true }, make("summary", {}, "Reasoning"), this.#reasoning);
  #text = make("div", {});
  #calls = make("pre", { className: "text", hidden: true });
  #isPlain = true;
  #isDue = false;
  message = {};
  element = make("div", { className: "reply" }, this.#fold, this.#text, this.#calls);

  /** Show a whole message. A plain one, such as a continued text, is not read as Markdown. */
  set({ content, reasoning, tool_calls }, isPlain = this.#isPlain) {
    if (isPlain !== this.#isPlain) this.#text.replaceChildren();
    this.#isPlain = isPlain;
    this.#text.className = isPlain ? "content text" : "content markdown";
    this.message = { content: content ?? "", reasoning: reasoning ?? "", tool_calls };
    this.#draw();
  }

  add({ content = "", reasoning = "", tool_calls = [] }) {
    this.message.content += content;
    this.message.reasoning += reasoning;
    for (const { index, function: part } of tool_calls) {
      const call = ((this.message.tool_calls ??= [])[index] ??= { function: { arguments: "" } });
      call.function.name ??= part.name;
      call.function.arguments += part.arguments ?? "";
    }
  }

  drawSoon() {
    if (!this.#isDue) requestAnimationFrame(() => this.#draw());
    this.#isDue = true;
  }

  #draw() {
    this.#isDue = false;
    const { content, reasoning, tool_calls = [] } = this.message;
    if (this.#isPlain) write(this.#text, content);
    else drawMarkdown(this.#text, content);
    write(this.#reasoning, reasoning);
    write(this.#calls, tool_calls.map(({ function: f }) => `${f.name}(${f.arguments})`).join("\n"));
    this.#fold.hidden = !reasoning;
    this.#calls.hidden = !tool_calls.length;
  }
}
