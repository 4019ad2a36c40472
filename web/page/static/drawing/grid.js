// A table of values, which scrolls sideways where it is too wide.

import { make } from "./elements.js";
import { number } from "./wording.js";

/** A cell is text, a number or a whole <td>. A heading of numbers is aligned with them. */
export function grid(label, heads, rows) {
  const className = (cell) => (typeof cell === "number" ? "figure" : "");
  const head = (name, i) => make("th", { scope: "col", className: className(rows[0]?.[i]) }, name);
  const cell = (value) =>
    value instanceof Node
      ? value
      : make("td", { className: className(value) }, className(value) ? number(value) : value);
  const body = make("tbody", {});
  for (const cells of rows) body.append(make("tr", {}, ...cells.map(cell)));
  const table = make("table", {}, make("thead", {}, make("tr", {}, ...heads.map(head))), body);
  return make("div", { className: "grid", role: "region", ariaLabel: label, tabIndex: 0 }, table);
}
