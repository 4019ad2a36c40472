// The chat view: the chat that the address names, and the box in which the next message is written.

import { newIdempotencyKey as newId } from "../../client.js";
import { find, keepRows, write } from "../drawing/elements.js";
import { keepAtEnd } from "../drawing/scrolling.js";
import { chatsName } from "../server/key.js";
import { savedDraft } from "../server/saved.js";
import { change, chats, loaded, onChange, whyUnsaved } from "./history.js";
import { attached, attaching, setAttached } from "./images.js";
import { drawList } from "./list.js";
import { readOptions, setOptions, shownModel } from "./options.js";
import { offerCures } from "./refusals.js";
import { bodyFor } from "./request.js";
import { changeTurn, start } from "./runs.js";
import { Turn } from "./turn.js";

const NO_IMAGES_IN_RAW = "A text that is continued as it is takes no images. See Options.";

const form = find("#ask");
const fields = form.elements;
const log = find("#turns");
const drawn = new Map(); // by id, each Turn that is shown
// What this tab was writing before it was reloaded.
const draft = savedDraft.read()?.chatsName === chatsName ? savedDraft.read() : {};
let chatId = draft.chatId ?? null; // null for a new chat
let isShown = false;

const turnsNow = () => chats.get(chatId)?.turns ?? [];

export async function showChat(signal, [named = null]) {
  await loaded;
  if (signal.aborted) return;
  if (named !== chatId) {
    chatId = named;
    setOptions(chats.get(chatId)?.options ?? { ...readOptions(), drops: false });
    offerCures(null);
    saveDraft();
  }
  find("#to-chat").href = chatId ? `#/chats/${chatId}` : "#/";
  isShown = true;
  // A turn that is drawn holds a connection while it streams.
  signal.addEventListener("abort", () => ((isShown = false), draw()));
  draw();
  log.scrollTop = log.scrollHeight;
  // On a phone, the keyboard would cover the chat.
  if (!matchMedia("(pointer: coarse)").matches) fields.message.focus({ preventScroll: true });
}

function draw() {
  const turns = isShown ? turnsNow() : [];
  const isBusy = turns.some(({ run }) => run);
  const focused = document.activeElement;
  const newRow = (turn) => drawn.set(turn.id, new Turn(chatId, turn, retry)).get(turn.id).element;
  const update = (_, turn) => drawn.get(turn.id).update(turn, !isBusy && turn === turns.at(-1));
  keepRows(log, turns, newRow, update);
  for (const [id, turn] of drawn) if (!turn.element.isConnected) turn.close(), drawn.delete(id);
  // Send and Stop keep their places, so that a double click on one never reaches the other.
  fields.send.disabled = isBusy;
  fields.stop.disabled = !isBusy;
  if (isShown && (focused.disabled || focused.hidden)) fields.message.focus();
  write(find("#unsaved"), whyUnsaved());
  drawList(chats.get(chatId));
}

function saveDraft() {
  savedDraft.write({ chatsName, chatId, message: fields.message.value, options: readOptions() });
}

/** It returns the server's refusal, if there is one and its chat is still shown. */
async function ask(turn, earlier, again) {
  const [id, options] = [chatId, { ...readOptions(), model: shownModel() }];
  setOptions(options);
  saveDraft();
  offerCures(null);
  log.scrollTop = log.scrollHeight;
  const refusal = await start(id, turn, bodyFor(turn, earlier, options), options);
  if (!refusal || id !== chatId) return null;
  offerCures(refusal, { hasHistory: earlier.length > 0, again });
  return refusal;
}

async function send() {
  await Promise.all([loaded, attaching]);
  const turn = { id: newId(), question: fields.message.value, images: attached };
  if (fields.send.disabled || !(turn.question.trim() || attached.length)) return;
  if (attached.length && fields.raw.checked) return offerCures(new Error(NO_IMAGES_IN_RAW));
  if (!chatId) location.replace(`#/chats/${(chatId = newId())}`);
  fields.message.value = "";
  setAttached([]);
  if (await ask(turn, turnsNow(), () => form.requestSubmit())) takeBack(turn);
}

/** A message that was refused goes back in the box, where it can be changed. */
function takeBack({ id, question, images }) {
  change(chatId, (chat) => (chat.turns = chat.turns.filter((turn) => turn.id !== id)));
  fields.message.value = [question, fields.message.value].filter(Boolean).join("\n");
  setAttached([...images, ...attached]);
}

function retry() {
  if (form.reportValidity()) ask(turnsNow().at(-1), turnsNow().slice(0, -1), retry);
}

function stop() {
  for (const { run } of turnsNow().filter(({ run }) => run)) {
    changeTurn(chatId, run.key, (turn) => (turn.run.isStopped = true));
  }
}

form.addEventListener("submit", (event) => (event.preventDefault(), send()));
form.addEventListener("input", saveDraft);
fields.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && isShown && !find("dialog[open]")) stop();
});
fields.stop.addEventListener("click", stop);
for (const id of ["#new-chat", "#start-anew"]) {
  find(id).addEventListener("click", () => ((location.hash = "/"), fields.message.focus()));
}

keepAtEnd(log);
onChange(draw);
setOptions(draft.options ?? {});
fields.message.value ||= draft.message ?? "";
