// The page's client, and the dialog that gives it a key.

import { Client } from "../client.js";
import { find, write } from "./elements.js";
import { savedChat, savedKey } from "./saved.js";

export const client = new Client({ key: savedKey.read() });

const dialog = find("#key-dialog");
const form = find("form", dialog);
let hasAsked = false;

/** It opens by itself only once, so that it can be closed. */
export function askForKey(error) {
  if (hasAsked) return;
  hasAsked = true;
  write(find(".error", form), client.key ? error.message : "");
  dialog.showModal();
}

function use(key) {
  savedKey.write(key);
  location.reload();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = form.elements.key.value.trim();
  try {
    await new Client({ key }).request("/v1/workers", { retry: false });
    use(key);
  } catch (error) {
    write(find(".error", form), error.message);
  }
});
form.elements.forget.addEventListener("click", () => {
  savedChat.write(null);
  use(null);
});
form.elements.close.addEventListener("click", () => dialog.close());
form.elements.forget.hidden = !client.key;
find("#change-key").addEventListener("click", () => dialog.showModal());
