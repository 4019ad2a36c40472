// The list of chats, and the title of the one that is shown with what can be done to it.

import { find, keepRows, make, write } from "../drawing/elements.js";
import { time } from "../drawing/wording.js";
import { change, chats } from "./history.js";
import { deleteChat } from "./runs.js";

const TITLE_CHARACTERS = 100;

const toggle = find("#show-chats");
let shown = null;

const shortened = (text) => [...text.trim().slice(0, 1000)].slice(0, TITLE_CHARACTERS).join("");
const titleOf = ({ title, turns }) => title || shortened(turns[0].question) || "An image";

export function drawList(chat) {
  shown = chat;
  const newestFirst = [...chats.values()].sort((a, b) => b.usedAt - a.usedAt);
  keepRows(find("#chats"), newestFirst, newRow, update);
  write(find("#chat h2"), chat ? titleOf(chat) : "");
  find("#rename-chat").hidden = find("#delete-chat").hidden = !chat;
}

function newRow({ id }) {
  const cells = ["gist", "faint"].map((className) => make("span", { className }));
  return make("li", {}, make("a", { href: `#/chats/${id}` }, ...cells));
}

function update(row, chat) {
  const isAnswering = chat.turns.some(({ run }) => run);
  write(find(".gist", row), titleOf(chat));
  write(find(".faint", row), isAnswering ? "Answering…" : time(chat.usedAt / 1000));
  row.firstChild.ariaCurrent = chat.id === shown?.id ? "page" : null;
}

// On a phone, the list takes the chat's place while it is open.
toggle.addEventListener("click", () => (toggle.ariaExpanded = toggle.ariaExpanded !== "true"));
for (const id of ["#chats", "#new-chat"]) {
  find(id).addEventListener("click", () => (toggle.ariaExpanded = false));
}
find("#rename-chat").addEventListener("click", () => {
  const title = prompt("A name for this chat:", titleOf(shown));
  if (title !== null) change(shown.id, (chat) => (chat.title = shortened(title)));
});
find("#delete-chat").addEventListener("click", () => {
  if (!confirm(`Delete “${titleOf(shown)}”, and its jobs on the server?`)) return;
  deleteChat(shown.id);
  location.replace("#/");
});
