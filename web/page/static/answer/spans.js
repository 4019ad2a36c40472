// The Markdown within a line: code, links and emphasis. Only marks that come in pairs are taken
// out, so every other character stays as the model wrote it, and a backslash always does.

import { make } from "../drawing/elements.js";

const MAX_OPEN_MARKS = 8;
// A longer line stays as it was written, since it is read again with each token.
const MAX_LINE_CHARACTERS = 20_000;
const ADDRESS = /https?:\/\/(?:[^\s()<>"`，。]|\([^\s()]{0,200}\)){1,2000}/.source;
// Each span has a longest length, so that a text of unclosed ones takes no quadratic time.
const SPAN = new RegExp(
  [
    /(?<ticks>`{1,3})(?<code>[^`].{0,1000}?)\k<ticks>(?!`)/.source,
    `!?\\[(?<label>[^[\\]]{0,500})\\]\\((?<address>${ADDRESS})\\)`,
    `(?<bare>${ADDRESS})(?<![.,:;!?'*_~\\]])`,
    /(?<!\\)(?<marks>\*+|_+|~+)/.source,
  ].join("|"),
  "g",
);
// Marks count at the edge of a word, but not inside a name, a path or a product. Scripts that put
// no space between words are left out of LETTER.
const LETTER = String.raw`[\d\p{sc=Latin}\p{sc=Cyrillic}\p{sc=Greek}]`;
const INSIDE_BEFORE = new RegExp(`${LETTER}[./]?$`, "u");
const INSIDE_AFTER = new RegExp(`^[./(]?${LETTER}`, "u");

export function spans(text) {
  const all = new DocumentFragment();
  text.split("\n").forEach((line, index) => all.append(index ? "\n" : "", ...spansOf(line)));
  all.normalize();
  return all;
}

function spansOf(line, isInLink = false) {
  if (line.length > MAX_LINE_CHARACTERS) return [line];
  const nodes = [];
  const open = []; // the text nodes of the marks that wait for their pair
  let at = 0;
  for (const { 0: whole, index, groups } of line.matchAll(SPAN)) {
    const { code, label, address, bare, marks } = groups;
    nodes.push(line.slice(at, index));
    at = index + whole.length;
    if (code) nodes.push(make("code", {}, code));
    else if (address) nodes.push(link(address, label ? spansOf(label, true) : [address]));
    else if (bare) nodes.push(isInLink ? bare : link(bare, [bare]));
    else pair(marks, line.slice(Math.max(0, index - 2), index), line.slice(at, at + 2), nodes, open);
  }
  return [...nodes, line.slice(at)];
}

/** Close what these marks can close. The rest stay as text, which later marks may still close. */
function pair(marks, before, after, nodes, open) {
  const own = new Text(marks);
  const isMarkup = marks[0] === "~" ? marks.length === 2 : marks.length <= 3;
  const mayClose = isMarkup && /\S$/.test(before) && !INSIDE_AFTER.test(after);
  const mayOpen = isMarkup && /^[^\s./,)]/.test(after) && !INSIDE_BEFORE.test(before);
  while (mayClose && own.length) {
    const place = open.findLastIndex(({ data }) => data[0] === marks[0]);
    if (place < 0) break;
    const opening = open[place];
    const used = Math.min(2, opening.length, own.length);
    const tag = marks[0] === "~" ? "del" : used === 2 ? "strong" : "em";
    nodes.push(make(tag, {}, ...nodes.splice(nodes.lastIndexOf(opening) + 1)));
    for (const each of [opening, own]) each.deleteData(0, used);
    open.length = opening.length ? place + 1 : place;
  }
  nodes.push(own);
  if (mayOpen && own.length && open.length < MAX_OPEN_MARKS) open.push(own);
}

/** An image becomes a link too, since loading it would tell its host what was written. */
function link(href, label) {
  return make("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...label);
}
