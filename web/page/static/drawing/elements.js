// Finding and making elements. A string only ever becomes a text node.

export const find = (selector, within = document) => within.querySelector(selector);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Writing the same text again would undo a selection, and make a screen reader repeat it. */
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function badge(element, kind, text = kind) {
  element.className = `badge ${kind}`;
  write(element, text);
}

/** Give a list a row for each item. One that stays is never moved, which would take its focus. */
export function keepRows(list, items, newRow, update) {
  const ids = new Set(items.map(({ id }) => id));
  for (const row of [...list.children]) if (!ids.has(row.dataset.id)) row.remove();
  items.forEach((item, index) => {
    const there = list.children[index] ?? null;
    const row = there?.dataset.id === item.id ? there : list.insertBefore(newRow(item), there);
    row.dataset.id = item.id;
    update(row, item);
  });
}
