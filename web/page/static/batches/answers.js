// A table batch's first answers, with a column for each field.

import { make } from "../drawing/elements.js";
import { grid } from "../drawing/grid.js";
import { readAnswers, reworded } from "./calls.js";

export async function firstAnswers(batch) {
  const { fields, rows } = await readAnswers(batch);
  const heads = fields.length ? fields : ["Answer"];
  const text = (value) => make("td", {}, make("div", { className: "text" }, value));
  const cells = ({ row, asked, values, error }) => [
    row,
    text(asked),
    ...(error ? [make("td", { className: "error", colSpan: heads.length }, reworded(error))] : values.map(text)),
  ];
  return grid("First answers", ["Row", "Asked", ...heads], rows.map(cells));
}
