// Where each row's prompt comes from: a column, a template of several, or words for every image.

import { find, write } from "../drawing/elements.js";

const TEMPLATE = ""; // the column's value when there is a template instead

const { column, template } = find("#new-batch").elements;
let isForImages = false;

const wantsTemplate = () => isForImages || (column.length > 0 && column.value === TEMPLATE);

const isUsual = (name) => /^\s*prompt\s*$/i.test(name);

export const lacksTemplate = () => wantsTemplate() && !isForImages && !template.value;

export function chosenPrompt() {
  const { name, value } = wantsTemplate() ? template : column;
  return value ? { [name]: value } : {};
}

export function forgetPrompt(hasImages) {
  if (hasImages !== isForImages) template.value = "";
  isForImages = hasImages;
  column.replaceChildren();
  write(find("#template span"), hasImages ? "What to do with each image" : "Template, with columns in {braces}");
  template.placeholder = "Describe the image.";
  showPrompt();
}

/** The columns may be others now, and an old one's name would steer the search for the header. */
export function forgetColumn() {
  if (!wantsTemplate()) column.replaceChildren();
}

export function showPrompt() {
  column.parentNode.hidden = !column.length;
  template.parentNode.hidden = !wantsTemplate();
}

/** A file without a prompt column starts at its wordiest. */
export function offerColumns({ problem, columns, wordiest_column }) {
  // A file of whole requests, or of bare lines, needs no choice.
  if (isForImages || !(problem || column.length || columns.some(isUsual))) return;
  const before = column.length ? column.value : null;
  const offered = [...column.options].slice(0, -1).map(({ value }) => value);
  if (!columns.length || String(columns) === String(offered)) return;
  const options = columns.map((name) => new Option(name, name));
  column.replaceChildren(...options, new Option("A template of several columns", TEMPLATE));
  const usual = columns.find(isUsual) ?? wordiest_column ?? columns[0];
  column.value = [...columns, TEMPLATE].includes(before) ? before : usual;
  template.placeholder = `Summarise this: {${usual}}`;
}
