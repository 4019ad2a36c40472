// The calls that read a table on the server, and their messages in the form's words.

import { explain } from "../server/errors.js";
import { client } from "../server/key.js";

// A big file takes long to read, and each try would read it again.
const SLOW = { retry: false, stallMs: 600_000 };
const LABELS = {
  column: "The prompt is in",
  template: "Template",
  system: "Instructions",
  raw: "Raw",
  sheet: "Sheet",
  separator: "Separator",
  "header-row": "Header row",
  encoding: "Encoding",
};
const OPTION = new RegExp(`--(${Object.keys(LABELS).join("|")})\\b`, "g");

export const post = (path, body, headers) => client.request(path, { method: "POST", body, headers, ...SLOW });

export const readAnswers = ({ id }) => client.request(`/v1/tables/batches/${id}/answers`, SLOW);

export const runRest = ({ id }) => post(`/v1/tables/batches/${id}/rest`, "{}");

/** For what would expire by itself anyway. */
export const discard = (path) => client.request(path, { method: "DELETE", retry: false }).catch(() => {});

/** The messages are the command's, and name its options, which are this form's fields. */
export function reworded(message) {
  return message
    .replace(/^fields(\[\d+\])?: /, "")
    .replace(/^max_tokens:/, "Longest answer:")
    .replace(/.*: say what to do, as in --template .*/, "Say what to do with each image, or add a field.")
    .replace(/ Name the prompt's column with --column.*/, " Choose the prompt's column.")
    .replace(/ If it opens a cell, add --format csv\./, "")
    .replace(/(Send a prompt instead|Add --raw to send the text as it is)\./, "Under Settings, choose Raw.")
    .replace(/add --header-row 0/, "set --header-row to “None”")
    .replace(/--encoding names another\./, "If that looks wrong, change --encoding.")
    .replace(/--schema/g, "a field")
    .replace(OPTION, (_, name) => `“${LABELS[name]}”`);
}

export const why = (error) => reworded(explain(error));
