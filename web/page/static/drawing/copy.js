// A button that copies an element's text.

import { make, write } from "./elements.js";

const SAID_FOR_MS = 2000;

export function copyButton(source) {
  const button = make("button", { type: "button", className: "small" }, "Copy");
  button.addEventListener("click", async () => {
    write(button, (await copy(source)) ? "Copied" : "Selected: copy it yourself");
    setTimeout(() => write(button, "Copy"), SAID_FOR_MS);
  });
  return button;
}

async function copy(source) {
  try {
    await navigator.clipboard.writeText(source.textContent);
    return true;
  } catch {
    // On plain http there is no navigator.clipboard.
    getSelection().selectAllChildren(source);
    return document.execCommand("copy");
  }
}
