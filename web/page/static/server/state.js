// What the server last said of its models and its clock, for every view that needs them.

const listeners = [];
let aheadBy = 0;
export let models = null; // as /v1/models lists them, or null before the first answer

/** The server's time in seconds, which the browser's own clock may be far from. */
export const now = () => Date.now() / 1000 + aheadBy;

export const onModels = (listener) => listeners.push(listener);

export function remember(newModels, time) {
  [models, aheadBy] = [newModels, time - Date.now() / 1000];
  for (const listener of listeners) listener();
}

/** "loaded", "loading", "downloading", "failed", "unloaded" if a job would load it, or "no worker". */
export const stateOf = ({ state, on_demand }) =>
  state === "unloaded" && !on_demand ? "no worker" : state;
