// The page's client, and the dialog that gives it a key. All tabs use the same key.

import { Client } from "../../client.js";
import { find, write } from "../drawing/elements.js";
import { number } from "../drawing/wording.js";
import { explain } from "./errors.js";
import { persist } from "./poll.js";
import { savedDraft, savedHeir, savedKey, savedRefusal } from "./saved.js";

export const client = new Client({ key: savedKey.read() });
// The browser's database of this key's chats.
export const chatsName = `tokenspool.chats.${ownerOfChats(fingerprint(client.key ?? ""))}`;
// Resolves to /v1/keys/current, with its `name` and `admin`, or to {} if the key is refused.
export const user = readUser();

const dialog = find("#key-dialog");
const form = find("form", dialog);
const refused = savedRefusal.read();
let hasAsked = false;

function readUser() {
  return persist(() => client.request("/v1/keys/current")).catch(() => ({}));
}

/** Too short to give the key away. On plain http there is no crypto.subtle. */
function fingerprint(key) {
  return [...key].reduce((sum, each) => Math.imul(sum ^ each.charCodeAt(0), 0x1000193) >>> 0, 0);
}

/** A first key that was made here takes over the chats from the time without a key. */
function ownerOfChats(own) {
  const [heir, nobody] = [savedHeir.read() ?? fingerprint(""), fingerprint("")];
  return own === heir ? nobody : own === nobody ? "none" : own;
}

/** The dialog opens by itself once, so it can be closed. */
export function askForKey(error) {
  if (hasAsked) return;
  hasAsked = true;
  if (!client.key) return dialog.showModal();
  // Another tab may have changed the key just now.
  if (savedKey.read() !== client.key) return startAgain();
  // Its chats are only put away, since an admin can give a key that has expired more time.
  useKey(null, { reason: explain(error), chatsName });
}

/** Go on under the server's first key, which `make` gives, with no reload: its secret is on show. */
export async function takeFirstKey(make) {
  hasAsked = true; // Calls that are on their way without a key will be refused.
  try {
    const made = await make();
    savedHeir.write(fingerprint(made.key));
    savedKey.write((client.key = made.key));
    return made;
  } catch (error) {
    hasAsked = false;
    throw error;
  }
}

function useKey(key, refusal = null) {
  savedRefusal.write(refusal);
  savedKey.write(key);
  startAgain();
}

function startAgain() {
  if (savedKey.read() !== client.key) savedDraft.write(null);
  location.reload();
}

async function forget() {
  if (!confirm("Forget the key, and delete its chats from this browser?")) return;
  await new Promise((resolve) => {
    const request = indexedDB.deleteDatabase(refused?.chatsName ?? chatsName);
    request.onsuccess = request.onerror = request.onblocked = resolve;
  }).catch(() => {});
  useKey(null);
}

function showUser({ name, admin, keys_required, tokens_per_day, today }) {
  if (keys_required === false) write(find("#key-state"), "This server needs no key.");
  if (!keys_required) return;
  const whose = name ? name + (admin ? " (admin)" : "") : "admin";
  const left = tokens_per_day == null ? "" : ` It has ${number(today.left_tokens)} tokens left today.`;
  write(find("#whose"), whose);
  write(find("#key-state"), `The key in use is ${name ? `${name}'s` : "the server's own"}.${left}`);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = form.elements.key.value.trim();
  try {
    await new Client({ key }).request("/v1/workers", { retry: false });
    useKey(key);
  } catch (error) {
    write(find(".error", form), explain(error));
  }
});
form.elements.forget.addEventListener("click", forget);
form.elements.close.addEventListener("click", () => dialog.close());
form.elements.forget.hidden = !client.key && !refused;
write(find(".error", form), refused?.reason ?? "");
find("#change-key").addEventListener("click", () => {
  dialog.showModal();
  readUser().then(showUser);
});
user.then(showUser);
// A page that comes back from the browser's history has heard no storage event.
for (const event of ["storage", "pageshow"]) {
  addEventListener(event, () => savedKey.read() !== client.key && startAgain());
}
