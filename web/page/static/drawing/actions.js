// Buttons whose work is on the server, and takes a while or fails.

import { explain } from "../server/errors.js";
import { find, make, write } from "./elements.js";

/** A failure is written to `problem`. A busy button is not disabled, which would take its focus. */
export function onPress(button, problem, act) {
  button.addEventListener("click", async (event) => {
    event.preventDefault();
    if (button.ariaBusy === "true") return;
    button.ariaBusy = true;
    write(problem, "");
    await act().catch((error) => write(problem, explain(error)));
    button.ariaBusy = false;
  });
  return button;
}

/** The end of a list's row: a button for each action, by its name, and a line for its failure. */
export function actionBar(actions) {
  const problem = make("p", { className: "error", role: "alert" });
  const buttons = Object.entries(actions).map(([name, act]) =>
    onPress(make("button", { type: "button", className: "small", name }, name), problem, act),
  );
  return make("div", { className: "actions" }, make("div", { className: "row" }, ...buttons), problem);
}

/** Show only the actions that are `offered`. The focus passes from one that goes to one that stays. */
export function offerActions(row, offered) {
  const bar = find(".actions", row);
  const focused = bar.contains(document.activeElement) && document.activeElement;
  for (const button of bar.querySelectorAll("button")) button.hidden = !offered[button.name];
  if (focused?.hidden) find("button:not([hidden])", bar)?.focus();
}

export function saveFile(parts, name) {
  const link = make("a", { href: URL.createObjectURL(new Blob(parts)), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
