// A button that copies a text.

import { make, write } from "./elements.js";

const SAID_FOR_MS = 2000;

/** `textOf` is called with the button when it is pressed. */
export function copyButton(name, textOf) {
  const button = make("button", { type: "button", className: "small" }, name);
  button.addEventListener("click", async () => {
    write(button, (await copy(textOf(button))) ? "Copied" : "The browser forbids copying");
    setTimeout(() => write(button, name), SAID_FOR_MS);
  });
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // On plain http there is no navigator.clipboard.
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    const isCopied = document.execCommand("copy");
    document.oncopy = null;
    return isCopied;
  }
}
