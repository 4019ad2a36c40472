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
