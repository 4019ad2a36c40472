// A model's Markdown as elements. Its text only ever becomes text nodes, and nothing is loaded.

import { copyButton } from "../drawing/copy.js";
import { find, make, patch } from "../drawing/elements.js";
import { spans } from "./spans.js";

// Deeper quotes and lists stay as they were written.
const MAX_DEPTH = 8;
const FENCE = /^( {0,8})(`{3,}(?=[^`]*$)|~{3,})\s*(.*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;

/** Show `text` in `element`. Only what has changed is touched. */
export function drawMarkdown(element, text) {
  // Many a model's first token starts with a space.
  const found = blocks(text.replace(/^ (?=\S)/, "").split(/\r?\n/), 0);
  found.forEach(({ source, draw }, index) => {
    const old = element.children[index];
    if (old?.source === source) return;
    (old ? patch(old, draw()) : element.appendChild(draw())).source = source;
  });
  while (element.children.length > found.length) element.lastChild.remove();
}

function blocks(lines, depth) {
  const found = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [end, draw] = (kindAt(lines, at, depth) ?? paragraph)(lines, at, depth);
    found.push({ source: lines.slice(at, end).join("\n"), draw });
    at = end;
  }
  return found;
}

/** The reader of the block that starts here. Each returns the block's end, and how to draw it. */
function kindAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [at + 1, () => make("hr", {})];
  if (line.includes("|") && TABLE_RULE.test(lines[at + 1] ?? "")) return table;
  if (depth >= MAX_DEPTH) return null;
  return QUOTE.test(line) ? quote : ITEM.test(line) ? list : null;
}

function until(lines, from, isPast) {
  let at = from;
  while (at < lines.length && !isPast(lines[at], at)) at++;
  return at;
}

const nested = (lines, depth) => blocks(lines, depth + 1).map(({ draw }) => draw());

const unindented = (line, spaces) => line.replace(new RegExp(`^ {0,${spaces}}`), "");

function paragraph(lines, at, depth) {
  const end = until(lines, at + 1, (line, next) => !line.trim() || kindAt(lines, next, depth));
  return [end, () => make("p", {}, spans(lines.slice(at, end).join("\n")))];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  // The page's own headings are the first two levels.
  return [at + 1, () => make(`h${Math.min(marks.length + 2, 6)}`, {}, spans(text))];
}

function code(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]);
  const closing = new RegExp(`^ *${fence[0]}{${fence.length},} *$`);
  const end = until(lines, at + 1, (line) => closing.test(line));
  const draw = () => {
    const text = lines.slice(at + 1, end).map((line) => unindented(line, indent.length));
    const shown = make("code", {}, text.join("\n"));
    const name = make("span", { className: "faint" }, language);
    const copy = copyButton("Copy", (button) => find("code", button.closest("figure")).textContent);
    const caption = make("figcaption", { className: "row" }, name, copy);
    return make("figure", {}, caption, make("pre", { tabIndex: 0 }, shown));
  };
  return [end + 1, draw];
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [end, () => make("blockquote", {}, ...nested(inner, depth))];
}

function list(lines, at, depth) {
  const [, indent, marker] = ITEM.exec(lines[at]);
  const isNumbered = /\d/.test(marker);
  const items = [];
  let end = at;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && /\d/.test(item[2]) === isNumbered; ) {
    const isOutside = (line) => line.trim() && line.search(/\S/) < indent.length + 2;
    const start = end;
    end = until(lines, start + 1, isOutside);
    const rest = lines.slice(start + 1, end).map((line) => unindented(line, item[0].length));
    items.push([item[2], lines[start].slice(item[0].length), ...rest]);
  }
  // A number is text, since the browser would count by itself.
  const drawItem = ([mark, ...rest]) => {
    const shown = make("span", {}, isNumbered ? `${mark} ` : "• ");
    return make("li", {}, shown, make("div", {}, ...nested(rest, depth)));
  };
  return [end, () => make(isNumbered ? "ol" : "ul", {}, ...items.map(drawItem))];
}

function table(lines, at) {
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    const texts = cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
    return make("tr", {}, ...texts.map((text) => make(tag, {}, spans(text))));
  };
  const draw = () => {
    const rows = lines.slice(at + 2, end).map((line) => row(line, "td"));
    const whole = make("table", {}, row(lines[at], "th"), ...rows);
    return make("div", { className: "wide", tabIndex: 0 }, whole);
  };
  return [end, draw];
}
