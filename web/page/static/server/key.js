// The page's client, and the dialog that gives it a key. All tabs use the same key.

import { Client, newIdempotencyKey } from "../../client.js";
import { find, write } from "../drawing/elements.js";
import { explain } from "./errors.js";
import { persist } from "./poll.js";
import { savedChat, savedKey, savedKeyMark, savedRefusal } from "./saved.js";

export const client = new Client({ key: savedKey.read() });
// It changes with the key. A tab's chat is kept under it, so that no chat outlasts its key.
export const keyMark = savedKeyMark.read();

// Resolves to {name, admin} of the key in use, once the server has said. With no key on a server
// that needs none, the name is null and the user is an admin.
export const user = persist(() => client.request("/v1/keys/current")).catch(() => ({}));

const dialog = find("#key-dialog");
const form = find("form", dialog);
let hasAsked = false;

/** A key that is refused is forgotten. The dialog opens by itself once, so it can be closed. */
export function askForKey(error) {
  if (hasAsked) return;
  hasAsked = true;
  if (client.key) return use(null, explain(error));
  write(find(".error", form), savedRefusal.read() ?? "");
  savedRefusal.write(null);
  dialog.showModal();
}

function use(key, refusal = null) {
  // Another tab may have changed the key just now.
  if (key !== client.key && savedKeyMark.read() === keyMark) {
    savedKey.write(key);
    savedKeyMark.write(newIdempotencyKey());
  }
  savedRefusal.write(refusal);
  startAgain();
}

function startAgain() {
  if (savedKeyMark.read() !== keyMark) savedChat.write(null);
  location.reload();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = form.elements.key.value.trim();
  try {
    await new Client({ key }).request("/v1/workers", { retry: false });
    use(key);
  } catch (error) {
    write(find(".error", form), explain(error));
  }
});
form.elements.forget.addEventListener("click", () => use(null));
form.elements.close.addEventListener("click", () => dialog.close());
form.elements.forget.hidden = !client.key;
find("#change-key").addEventListener("click", () => dialog.showModal());
// A page that comes back from the browser's history has heard no storage event.
for (const event of ["storage", "pageshow"]) {
  addEventListener(event, () => savedKeyMark.read() !== keyMark && startAgain());
}
