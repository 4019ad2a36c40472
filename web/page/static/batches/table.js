// The form for a new batch: it uploads the file, and keeps the preview in step with each change.

import { onPress } from "../drawing/actions.js";
import { onDrop } from "../drawing/drop.js";
import { find, write } from "../drawing/elements.js";
import { ModelChoice } from "../drawing/model_choice.js";
import { counted } from "../drawing/wording.js";
import { modelsKnown, refusesImages } from "../server/state.js";
import { watchBatches } from "./batches.js";
import { discard, post, reworded, why } from "./calls.js";
import { namedFields } from "./fields.js";
import { chosenPrompt, forgetColumn, forgetPrompt, lacksTemplate, offerColumns, showPrompt } from "./prompt.js";
import { drawSent } from "./sent.js";
import { choose, chosen, forgetShape, isHeaderInDoubt, showShape } from "./shape.js";
import { sourceOf } from "./source.js";
import { forgetTrial, isTrial, isTried, markTrial, startBatch, tryRows } from "./start.js";

// An upload that is never started goes by itself.
const KEPT_SECONDS = 6 * 3600;
const TYPING_MS = 600;
const WHICH_HEADER = "Does a row name the columns? Choose it, or “None”, under “Header row”.";
const NO_VISION = "This model takes no images. Choose another under Settings, or ask an admin to add one.";

const card = find("#batches");
const form = find("#new-batch");
const fields = form.elements;
const choice = new ModelChoice(fields.model);
let source = null; // the upload's `id`, and its `images` if it has some
let turn = 0; // of the newest upload or preview; an older one's answer is passed over
let typing, again, refreshList;

export function showBatches(signal, [named]) {
  const isShown = (batch) => !isTrial(batch);
  refreshList = watchBatches(card, signal, { isShown, named, none: "There are no batches yet.", more: find("#older-batches") });
}

function asked() {
  const values = { file_id: source.id, raw: fields.raw.checked, ...chosen, ...chosenPrompt() };
  for (const name of ["system", "encoding", "model", "max_tokens", "temperature"]) {
    const { value, type, parentNode } = fields[name];
    if (value && !parentNode.hidden) values[name] = type === "number" ? Number(value) : value;
  }
  const named = namedFields();
  // At a model's own temperature, a field is too often made up.
  return { ...(named.length && { temperature: 0 }), ...values, fields: named };
}

function show({ state = "", problem, notes = [], first_requests = [] }) {
  write(find("#batch-state"), [...notes.map(reworded), state].join("\n").trim());
  write(find("#batch-error"), reworded(problem ?? ""));
  drawSent(first_requests, source?.images);
  fields.again.hidden = true;
  fields.start.disabled = fields.sample.disabled = !first_requests.length;
  if (first_requests.length) markTrial(isTried(asked()));
}

/** `work` returns what is to be done with its result, if no newer work has begun by then. */
async function attempt(state, work) {
  const own = ++turn;
  const tell = (text) => own === turn && show({ state: text });
  tell(state);
  try {
    const next = await work(tell);
    if (own === turn) next();
  } catch (error) {
    if (own !== turn) return;
    show({ problem: why(error) });
    again = () => attempt(state, work);
    fields.again.hidden = !(error.status === 0 || error.status >= 429);
  }
}

function forgetFile() {
  if (source) discard(`/v1/files/${source.id}`);
  source = null;
  turn++;
  clearTimeout(typing);
  find("#batch-options").hidden = true;
  forgetShape();
  forgetTrial();
}

function upload(files) {
  forgetFile();
  if (!files.length) return show({});
  attempt("Uploading…", async (tell) => {
    const { file, images } = await sourceOf(files, tell);
    tell("Uploading…");
    const body = new FormData();
    body.append("purpose", "table");
    body.append("expires_after[seconds]", KEPT_SECONDS);
    body.append("file", file);
    const { id } = await post("/v1/files", body);
    await modelsKnown;
    return () => {
      source = { id, images };
      forgetPrompt(Boolean(images));
      find("#batch-shape").hidden = fields.system.parentNode.hidden = Boolean(images);
      find("#batch-options").hidden = false;
      preview();
    };
  });
}

function preview() {
  clearTimeout(typing);
  showPrompt();
  const model = choice.draw(({ takes_images }) => takes_images || !source.images);
  if (lacksTemplate()) return show({});
  if (source.images && refusesImages(model)) return show({ problem: NO_VISION });
  attempt("Reading…", async () => {
    const sent = JSON.stringify(asked());
    const report = await post("/v1/tables/preview", sent);
    return () => {
      showShape(report);
      if (isHeaderInDoubt(report)) report.problem = WHICH_HEADER;
      else offerColumns(report);
      if (report.problem && JSON.stringify(asked()) !== sent) return preview();
      showPrompt();
      const count = counted(report.prompts, source.images ? "image" : "prompt");
      show(report.problem ? { problem: report.problem } : { ...report, state: `${count}, sent like this:` });
    };
  });
}

form.addEventListener("input", ({ target }) => {
  if (target === fields.file) return upload([...target.files]);
  // Start is for what the preview shows.
  turn++;
  fields.start.disabled = fields.sample.disabled = true;
  markTrial(false);
  clearTimeout(typing);
  const isReshaped = choose(target);
  if (isReshaped || target === fields.encoding) forgetColumn();
  if (isReshaped || target === fields.column) preview();
  else typing = setTimeout(preview, TYPING_MS);
});
// Enter in a field must not start thousands of rows.
form.addEventListener("submit", (event) => event.preventDefault());
fields.again.addEventListener("click", () => again());
onPress(fields.sample, find("#batch-error"), () => frozen(() => tryRows(asked())));
onPress(fields.start, find("#batch-error"), async () => {
  await frozen(() => startBatch(asked()));
  forgetFile();
  fields.file.value = "";
  fields.file.focus();
  show({ state: "It has started. You can close the browser, and come back for the results." });
  refreshList();
});

/** Nothing is changed or started while a start is on its way. */
async function frozen(work) {
  const focused = document.activeElement;
  form.inert = true;
  try {
    await work();
  } finally {
    form.inert = false;
    focused.focus();
  }
}

onDrop(card, ({ files, items }) => {
  if (form.inert) return;
  if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
    return write(find("#batch-error"), "Open the folder, and drop the images that are in it.");
  }
  fields.file.files = files;
  upload([...files]);
});
