// The chats, in the browser's database for this key. Each edit is made to the stored chat in one
// transaction, so two tabs never overwrite one another.
//
// A chat is {id, title, usedAt, options, jobIds, turns}. A turn is {id, question, images},
// with a `run` while it is being answered and an `answer` once it has been.

import { chatsName } from "../server/key.js";

const STORE = "chats";
const FULL =
  "This browser's storage is full, so the newest messages last only until this tab closes." +
  " Delete some chats to make room.";
const FORBIDDEN = "This browser lets the page store nothing, so chats last until this tab closes.";

export const chats = new Map();
const unsaved = new Map(); // by chat, the edits that the database has refused
const listeners = [];
const otherTabs = new BroadcastChannel(chatsName);
const database = open();
let trouble = "";
export const loaded = load();
let lastChange = loaded;

export const onChange = (listener) => listeners.push(listener);

export const whyUnsaved = () => (unsaved.size ? trouble : "");

/** `edit` changes the chat in place, and may be called again. A chat with no turn is deleted. */
export const change = (id, edit) => (lastChange = lastChange.then(() => update(id, edit)));

async function update(id, edit) {
  const edits = [...(unsaved.get(id) ?? []), edit].filter(Boolean);
  let chat;
  try {
    await transact(async (store) => {
      chat = edited(id, await resultOf(store.get(id)), edits);
      if (edits.length) chat ? store.put(chat) : store.delete(id);
    });
    unsaved.delete(id);
    if (edits.length) otherTabs.postMessage(id);
    if (!chat) for (const other of unsaved.keys()) change(other);
  } catch (error) {
    trouble = error?.name === "QuotaExceededError" ? FULL : FORBIDDEN;
    unsaved.set(id, edits);
    chat = edited(id, structuredClone(chats.get(id)), edit ? [edit] : []);
  }
  chat ? chats.set(id, chat) : chats.delete(id);
  for (const listener of listeners) queueMicrotask(listener);
}

function edited(id, chat = { id, jobIds: [], turns: [] }, edits) {
  for (const edit of edits) edit(chat);
  return chat.turns.length ? chat : undefined;
}

async function load() {
  await transact(async (store) => {
    for (const chat of await resultOf(store.getAll())) chats.set(chat.id, chat);
  }).catch(() => {});
}

async function open() {
  const request = indexedDB.open(chatsName);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: "id" });
  const opened = await resultOf(request);
  // Forgetting the key deletes the database, which waits until every tab has closed it.
  opened.onversionchange = () => opened.close();
  return opened;
}

async function transact(work) {
  const transaction = (await database).transaction(STORE, "readwrite");
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  await Promise.all([work(transaction.objectStore(STORE)), ended]);
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

otherTabs.addEventListener("message", ({ data }) => change(data));
