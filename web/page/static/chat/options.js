// The model and the options of the next message, and what the user should know about them.

import { find, keepRows, make, write } from "../drawing/elements.js";
import { number } from "../drawing/wording.js";
import { models, onModels, stateOf } from "../server/state.js";
import { attached } from "./images.js";

const TYPED = ["max_tokens", "temperature", "system"];
const NOTES = {
  unloaded: () => "is not loaded. Your message loads it, so the answer takes longer to start.",
  loading: () => "is loading. You can send a message, and it will wait.",
  downloading: ({ downloaded_bytes, size_bytes }) =>
    `is downloading (${number((100 * downloaded_bytes) / size_bytes || 0)}%). A message will wait.`,
  failed: ({ reason }) => `could not be loaded: ${reason}`,
  "no worker": () => "has no worker. A message will wait until one is started.",
};

const form = find("#ask");
const fields = form.elements;
// The list of models comes later than the page, and changes, so the <select> cannot hold the choice.
let chosen = "";

export function readOptions() {
  const typed = Object.fromEntries(TYPED.map((name) => [name, fields[name].value]));
  return { ...typed, model: chosen, raw: fields.raw.checked, drops: fields.drops.checked };
}

export function setOptions(options) {
  for (const name of TYPED) fields[name].value = options[name] ?? "";
  for (const name of ["raw", "drops"]) fields[name].checked = Boolean(options[name]);
  chosen = options.model ?? "";
  draw();
}

export const shownModel = () => fields.model.value;

function draw() {
  const able = models?.filter(({ task }) => task === "generate") ?? [];
  const live = able.filter((model) => stateOf(model) !== "no worker");
  const usual = live.find((model) => model.default) ?? live[0] ?? able[0];
  const model = chosen ? able.find(({ id }) => id === chosen) : usual;
  const offered = chosen && !model ? [{ id: chosen, state: models && "gone" }, ...able] : able;
  keepRows(fields.model, offered, ({ id }) => make("option", { value: id }), label);
  const id = chosen || (usual?.id ?? "");
  if (fields.model.value !== id) fields.model.value = id;
  fields.model.hidden = !offered.length;
  write(find("#model-note"), models ? noteOn(model) : "");
  write(find("summary", form), summary(readOptions()));
}

function label(option, model) {
  const state = stateOf(model) ?? "loaded";
  write(option, state === "loaded" ? model.id : `${model.id} (${state})`);
}

function noteOn(model) {
  if (!model) return chosen ? `${chosen} is not served any more.` : "No model can chat here yet.";
  // Nothing is known of one that has never been loaded.
  if (attached.length && model.max_model_len && !model.takes_images) {
    const others = models.filter((each) => each.takes_images).map(({ id }) => id);
    const cure = others.length ? `Choose ${others.join(" or ")}.` : "No model here does.";
    return `${model.id} takes no images. ${cure}`;
  }
  return stateOf(model) in NOTES ? `${model.id} ${NOTES[stateOf(model)](model)}` : "";
}

/** The section is closed most of the time, and nothing in it should apply unseen. */
function summary({ max_tokens, temperature, system, raw, drops }) {
  const set = [
    max_tokens && `Max tokens ${max_tokens}`,
    temperature && `temperature ${temperature}`,
    system && "a system prompt",
    drops && "old turns left out",
    raw && "continuing the text",
  ].filter(Boolean);
  return set.length ? `Options: ${set.join(", ")}` : "Options";
}

fields.model.addEventListener("input", () => (chosen = fields.model.value));
form.addEventListener("input", draw);
// A field in a closed section could not show what is wrong with it.
find("details", form).addEventListener("invalid", (e) => (e.currentTarget.open = true), true);
onModels(draw);
