// A model's Markdown as elements. Its text only ever becomes text nodes, and nothing is loaded.

import { copyButton } from "../drawing/copy.js";
import { make } from "../drawing/elements.js";

// Deeper quotes, lists and emphasis stay as they were written.
const MAX_DEPTH = 8;
const FENCE = /^( {0,8})(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Each span has a longest length, so that a text of unclosed marks takes no quadratic time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[*_`~|#[\]])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,1000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<address>https?:\/\/[^\s()]{1,2000})\)/,
    /\*\*(?<strong>[^\s*].{0,1000}?)(?<!\s)\*\*(?!\*)/,
    /~~(?<del>[^\s~].{0,1000}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,1000}?)(?<![\s*])\k<mark>(?![\w*])/,
  ]
    .map(({ source }) => source)
    .join("|"),
  "g",
);

/** Show `text` in `element`. Blocks that have not changed are left alone, with any selection. */
export function drawMarkdown(element, text) {
  const found = blocks(text.split(/\r?\n/), 0);
  found.forEach(({ source, draw }, index) => {
    const old = element.children[index];
    if (old?.source === source) return;
    const fresh = Object.assign(draw(), { source });
    old ? old.replaceWith(fresh) : element.append(fresh);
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
    const caption = make("figcaption", { className: "row" }, name, copyButton(shown));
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
    items.push([lines[start].slice(item[0].length), ...rest]);
  }
  const draw = () => {
    const drawn = items.map((item) => make("li", {}, ...nested(item, depth)));
    return isNumbered ? make("ol", { start: parseInt(marker) }, ...drawn) : make("ul", {}, ...drawn);
  };
  return [end, draw];
}

function table(lines, at) {
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return make("tr", {}, ...cells.map((cell) => make(tag, {}, spans(cell.trim()))));
  };
  const draw = () => {
    const rows = lines.slice(at + 2, end).map((line) => row(line, "td"));
    const whole = make("table", {}, row(lines[at], "th"), ...rows);
    return make("div", { className: "wide", tabIndex: 0 }, whole);
  };
  return [end, draw];
}

function spans(text, depth = 0) {
  const all = new DocumentFragment();
  let at = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(SPAN) : []) {
    all.append(text.slice(at, match.index), span(match.groups, depth + 1));
    at = match.index + match[0].length;
  }
  all.append(text.slice(at));
  return all;
}

/** An image becomes a link too, since loading it would tell its host what was written. */
function span({ escaped, code, label, address, strong, del, em }, depth) {
  if (escaped) return escaped;
  if (code) return make("code", {}, code);
  if (address) {
    const link = { href: address, title: address, target: "_blank", rel: "noreferrer" };
    return make("a", link, spans(label || address, depth));
  }
  return make(strong ? "strong" : del ? "del" : "em", {}, spans(strong ?? del ?? em, depth));
}
