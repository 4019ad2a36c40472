// A new batch from a table: its file, its prompt, a preview, and the start.

import { find, make, write } from "../drawing/elements.js";
import { bytes, counted } from "../drawing/wording.js";
import { explain } from "../server/errors.js";
import { client } from "../server/key.js";
import { watchBatches } from "./batches.js";
import { choose, chosen, forgetShape, isHeaderInDoubt, showShape } from "./shape.js";

const MAX_BYTES = 50 * 2 ** 20;
// An upload that is never started goes by itself.
const KEPT_SECONDS = 6 * 3600;
const TYPING_MS = 600;
const TEMPLATE = ""; // the column's value when there is a template instead
const WHICH_HEADER = "Does a row name the columns? Choose it, or “None”, under “Header row”.";

const card = find("#batches");
const form = find("#new-batch");
const fields = form.elements;
let fileId = null;
let turn = 0; // of the newest upload or preview; an older one's answer is passed over
let typing;

export const showBatches = (signal) => watchBatches(card, signal);

function post(path, body) {
  // A big file takes long to read, and each try would read it again.
  return client.request(path, { method: "POST", body, retry: false, stallMs: 600_000 });
}

const wantsTemplate = () => fields.column.length > 0 && fields.column.value === TEMPLATE;

function asked() {
  const values = { file_id: fileId, raw: fields.raw.checked, ...chosen };
  const prompt = wantsTemplate() ? "template" : "column";
  for (const name of [prompt, "system", "encoding", "model", "max_tokens", "temperature"]) {
    const { value, type } = fields[name];
    if (value) values[name] = type === "number" ? Number(value) : value;
  }
  return JSON.stringify(values);
}

/** The command's messages name its options, which are this form's fields. */
function reworded(message) {
  return message
    .replace(/ Name the prompt's column with --column.*/, " Choose the prompt's column.")
    .replace(/ If it opens a cell, add --format csv\./, "")
    .replace(/add --header-row 0/, "set --header-row to “None”")
    .replace(/--(\w)([\w-]+)/g, (_, first, rest) => `“${first.toUpperCase()}${rest.replace("-", " ")}”`);
}

function show({ state = "", problem, notes = [], first_prompts = [] }) {
  write(find("#batch-state"), [state, ...notes.map(reworded)].join("\n"));
  write(find("#batch-error"), reworded(problem ?? ""));
  find("#prompts").replaceChildren(...first_prompts.map((text) => make("li", { className: "text" }, text)));
  fields.start.disabled = !first_prompts.length;
}

async function attempt(state, work) {
  const own = ++turn;
  show({ state });
  try {
    const next = await work();
    if (own === turn) next();
  } catch (error) {
    if (own === turn) show({ problem: explain(error) });
  }
}

function forgetFile() {
  if (fileId) client.request(`/v1/files/${fileId}`, { method: "DELETE", retry: false }).catch(() => {});
  fileId = null;
  turn++;
  find("#batch-options").hidden = true;
  fields.column.replaceChildren();
  forgetShape();
}

function upload(file) {
  forgetFile();
  if (!file) return show({});
  if (file.size > MAX_BYTES) return show({ problem: `A file may have ${bytes(MAX_BYTES)}. Split it.` });
  const body = new FormData();
  body.append("purpose", "table");
  body.append("expires_after[seconds]", KEPT_SECONDS);
  body.append("file", file);
  attempt("Uploading…", async () => {
    const { id } = await post("/v1/files", body);
    return () => {
      fileId = id;
      fields.model.replaceChildren(...[...find("#ask select").options].map((o) => o.cloneNode(true)));
      fields.model.value = find("#ask select").value;
      find("#batch-options").hidden = false;
      preview();
    };
  });
}

function preview() {
  clearTimeout(typing);
  find("#template").hidden = !wantsTemplate();
  if (wantsTemplate() && !fields.template.value) return show({});
  attempt("Reading…", async () => {
    const sent = asked();
    const report = await post("/v1/tables/preview", sent);
    return () => {
      showShape(report);
      // A file of whole requests, or of bare lines, needs no choice.
      const hasChoice = report.problem || fields.column.length || report.columns.some(isUsual);
      if (isHeaderInDoubt(report)) report.problem = WHICH_HEADER;
      else if (hasChoice) offerColumns(report);
      if (report.problem && asked() !== sent) return preview();
      fields.column.parentNode.hidden = !fields.column.length;
      show({ ...report, state: report.problem ? "" : `${counted(report.prompts, "prompt")}. The first:` });
    };
  });
}

const isUsual = (column) => /^\s*prompt\s*$/i.test(column);

/** A file without a prompt column starts at its wordiest. */
function offerColumns({ columns, wordiest_column }) {
  const before = fields.column.length ? fields.column.value : null;
  const offered = [...fields.column.options].slice(0, -1).map(({ value }) => value);
  if (!columns.length || String(columns) === String(offered)) return;
  const options = columns.map((name) => new Option(name, name));
  fields.column.replaceChildren(...options, new Option("A template of several columns", TEMPLATE));
  const usual = columns.find(isUsual) ?? wordiest_column ?? columns[0];
  fields.column.value = [...columns, TEMPLATE].includes(before) ? before : usual;
  fields.template.placeholder = `Summarise this: {${usual}}`;
}

form.addEventListener("input", ({ target }) => {
  if (target === fields.file) return upload(target.files[0]);
  // Start is for what the preview shows.
  turn++;
  fields.start.disabled = true;
  clearTimeout(typing);
  const isReshaped = choose(target);
  // The columns may be others now, and an old one's name would steer the search for the header.
  if ((isReshaped || target === fields.encoding) && !wantsTemplate()) fields.column.replaceChildren();
  if (isReshaped || target === fields.column) preview();
  else typing = setTimeout(() => fileId && preview(), TYPING_MS);
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt("Starting…", async () => {
    await post("/v1/tables/batches", asked());
    return () => {
      forgetFile();
      fields.file.value = "";
      fields.file.focus();
      show({ state: "It has started. You can close the browser, and come back for the results." });
    };
  });
});
card.addEventListener("dragover", (event) => event.preventDefault());
card.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  fields.file.files = event.dataTransfer.files;
  upload(fields.file.files[0]);
});
