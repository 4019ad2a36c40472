// How a table is read: the sheet, separator and header row that were used, which the user may change.

import { find, keepOptions } from "../drawing/elements.js";

const SEPARATORS = { ",": "Comma", ";": "Semicolon", "\t": "Tab", "|": "Bar", none: "None: one column" };

const { sheet, separator, header_row: header, encoding } = find("#new-batch").elements;

/** Only what is here is sent, so the server finds the rest anew when one of them changes. */
export let chosen = {};

export function forgetShape() {
  chosen = {};
  for (const select of [sheet, separator, header]) offer(select, [], null);
  encoding.value = "";
  encoding.parentNode.hidden = false;
}

/** Keep the user's choice in a field, and return whether it is one of these. */
export function choose(field) {
  if (field === sheet) chosen = { sheet: sheet.value };
  else if (field === separator) chosen.separator = separator.value;
  else if (field === header) chosen.header_row = Number(header.value);
  else return false;
  return true;
}

export const isHeaderInDoubt = (report) => report.first_rows.length > 0 && report.header_row === null;

export function showShape(report) {
  // A choice that made the file unreadable must stay on show, so that it can be changed back.
  if (report.problem && !report.first_rows.length) return;
  // Another sheet may have the column that is chosen next.
  if (report.sheets.length > 1) chosen.sheet = report.sheet;
  offer(sheet, report.sheets.map((name) => [name, name]), report.sheet);
  const signs = report.separator ? { [report.separator]: report.separator, ...SEPARATORS } : {};
  offer(separator, Object.entries(signs), report.separator);
  const rows = report.first_rows.map(({ row, text }) => [row, `Row ${row}: ${text}`]);
  offer(header, rows.length ? [[0, "None: every row is run"], ...rows] : [], report.header_row);
  encoding.parentNode.hidden = report.sheet !== null;
}

function offer(select, choices, value) {
  keepOptions(select, value === null ? [["", "Choose…"], ...choices] : choices, value ?? "");
  if (value === null) select.options[0].disabled = true;
  select.parentNode.hidden = !choices.length;
}
