// The model and the options of the next message, and what the user should know about them.

import { find, write } from "../drawing/elements.js";
import { ModelChoice } from "../drawing/model_choice.js";
import { hindranceOf, models, onModels, refusesImages } from "../server/state.js";
import { attached } from "./images.js";

const TYPED = ["max_tokens", "temperature", "system"];

const form = find("#ask");
const fields = form.elements;
const choice = new ModelChoice(fields.model);

export function readOptions() {
  const typed = Object.fromEntries(TYPED.map((name) => [name, fields[name].value]));
  return { ...typed, model: choice.chosen, raw: fields.raw.checked, drops: fields.drops.checked };
}

export function setOptions(options) {
  for (const name of TYPED) fields[name].value = options[name] ?? "";
  for (const name of ["raw", "drops"]) fields[name].checked = Boolean(options[name]);
  choice.chosen = options.model ?? "";
  draw();
}

export const shownModel = () => fields.model.value;

function draw() {
  const model = choice.draw();
  fields.model.hidden = !fields.model.length;
  write(find("#model-note"), models ? noteOn(model) : "");
  write(find("summary", form), summary(readOptions()));
}

function noteOn(model) {
  if (!model) return choice.chosen ? `${choice.chosen} is not served any more.` : "No model can chat here yet.";
  if (attached.length && refusesImages(model)) {
    const others = models.filter((each) => each.takes_images).map(({ id }) => id);
    const cure = others.length ? `Choose ${others.join(" or ")}.` : "No model here does.";
    return `${model.id} takes no images. ${cure}`;
  }
  if (!hindranceOf(model)) return "";
  const said = `${model.id} ${hindranceOf(model)}`;
  if (model.state === "failed") return `${said}: ${model.reason}`;
  const isLoadedByUse = model.state === "unloaded" && model.on_demand;
  return `${said}. ${isLoadedByUse ? "Your message loads it first." : "A message will wait for it."}`;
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

form.addEventListener("input", draw);
// A field in a closed section could not show what is wrong with it.
find("details", form).addEventListener("invalid", (e) => (e.currentTarget.open = true), true);
onModels(draw);
