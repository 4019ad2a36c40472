// What the server last said of its models and its clock, for every view that needs them.

import { number } from "../drawing/wording.js";

const listeners = [];
let aheadBy = 0;
export let models = null; // as /v1/models lists them, or null before the first answer

/** The server's time in seconds, which the browser's own clock may be far from. */
export const now = () => Date.now() / 1000 + aheadBy;

export const onModels = (listener) => listeners.push(listener);

export const modelsKnown = new Promise(onModels);

export function remember(newModels, time) {
  [models, aheadBy] = [newModels, time - Date.now() / 1000];
  for (const listener of listeners) listener();
}

/** "loaded", "loading", "downloading", "failed", "unloaded" if a job would load it, or "no worker". */
export const stateOf = ({ state, on_demand }) =>
  state === "unloaded" && !on_demand ? "no worker" : state;

/** Why a model cannot answer at once, as the rest of a sentence that starts with its name. */
export function hindranceOf(model) {
  const share = number((100 * model.downloaded_bytes) / model.size_bytes || 0);
  return {
    unloaded: "is not loaded",
    loading: "is loading",
    downloading: `is downloading (${share}%)`,
    failed: "could not be loaded",
    "no worker": "has no worker",
  }[stateOf(model)];
}

/** Nothing is known of a model that has never been loaded. */
export const refusesImages = (model) => Boolean(model?.max_model_len && !model.takes_images);
