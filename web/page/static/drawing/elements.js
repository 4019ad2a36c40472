// Finding and making elements. A string only ever becomes a text node.

export const find = (selector, within = document) => within.querySelector(selector);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Writing the same text again would undo a selection, and make a screen reader repeat it. */
export function write(element, text) {
  if (element.textContent === text) return;
  if (text && element.childNodes.length === 1) patch(element.firstChild, new Text(text));
  else element.textContent = text;
}

/**
 * Make `old` look like `fresh`, and return whichever is then in the page. What is in both stays,
 * with its selection, focus and scrolling. A button keeps its own label.
 */
export function patch(old, fresh) {
  if (old instanceof Text && fresh instanceof Text) {
    if (!fresh.data.startsWith(old.data)) old.data = fresh.data;
    else if (fresh.length > old.length) old.appendData(fresh.data.slice(old.length));
  } else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
    return fresh;
  } else if (!(old instanceof HTMLButtonElement) && !old.isEqualNode(fresh)) {
    const [olds, wanted] = [[...old.childNodes], [...fresh.childNodes]];
    wanted.forEach((node, index) => (olds[index] ? patch(olds[index], node) : old.append(node)));
    for (const extra of olds.slice(wanted.length)) extra.remove();
  }
  return old;
}

export function badge(element, kind, text = kind) {
  element.className = `badge ${kind}`;
  write(element, text);
}

/** The start of a list's row: its name, and a place for a badge. */
export const titleRow = (name) =>
  make("div", { className: "row" }, make("h3", {}, name), make("span", { className: "badge" }));

/** Give a <select> an option for each [value, text], without closing it if it is open. */
export function keepOptions(select, choices, value = select.value) {
  const items = [...new Map(choices)].map(([id, text]) => ({ id: String(id), text }));
  keepRows(select, items, ({ id }) => make("option", { value: id }), (option, { text }) => write(option, text));
  if (select.value !== String(value)) select.value = value;
}

/** Give a list a row for each item. A row is moved only if it must be, since that takes its focus. */
export function keepRows(list, items, newRow, update) {
  const ids = new Set(items.map(({ id }) => id));
  for (const row of [...list.children]) if (!ids.has(row.dataset.id)) row.remove();
  const rows = new Map([...list.children].map((row) => [row.dataset.id, row]));
  items.forEach((item, index) => {
    const row = rows.get(item.id) ?? newRow(item);
    if (row !== list.children[index]) list.insertBefore(row, list.children[index] ?? null);
    row.dataset.id = item.id;
    update(row, item);
  });
}
