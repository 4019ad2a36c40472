// A list on the page that follows one on the server.

import { find, keepRows, write } from "../drawing/elements.js";
import { explain } from "./errors.js";
import { poll } from "./poll.js";

const EVERY_MS = 1500;

/**
 * Keep a row in `list` for each item that `read` gives, and say in the paragraph after it if there
 * are none, or they are out of date. Returns a function that looks again at once.
 */
export function watchList(list, signal, { read, newRow, update, none = "", everyMs = EVERY_MS }) {
  const note = list.nextElementSibling;
  let newest = 0;
  const refresh = async () => {
    const own = ++newest;
    try {
      const items = await read({ retry: false, signal });
      if (own !== newest) return;
      const hadFocus = list.contains(document.activeElement);
      keepRows(list, items, newRow, update);
      if (hadFocus && !list.contains(document.activeElement)) find("h2", list.closest(".card")).focus();
      write(note, items.length ? "" : none);
      list.classList.remove("old");
    } catch (error) {
      if (signal.aborted) return;
      list.classList.add("old");
      write(note, `${explain(error)}${list.hasChildNodes() ? " These are out of date." : ""}`);
    }
  };
  poll(refresh, everyMs, signal);
  return refresh;
}
