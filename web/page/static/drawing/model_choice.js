// A <select> of the models that write text.

import { models, stateOf } from "../server/state.js";
import { keepOptions } from "./elements.js";

export class ModelChoice {
  // The list of models comes later than the page, and changes, so the <select> cannot hold the choice.
  chosen = "";

  constructor(select) {
    this.select = select;
    select.addEventListener("input", () => (this.chosen = select.value));
  }

  /** Return the model that is shown. Until the user chooses, that is the likeliest one that `suits`. */
  draw(suits = () => true) {
    const able = models?.filter(({ task }) => task === "generate") ?? [];
    const suited = able.filter(suits);
    const live = suited.filter((model) => stateOf(model) !== "no worker");
    const likeliest = live.find((model) => model.default) ?? live[0] ?? suited[0] ?? able[0];
    const id = this.chosen || (likeliest?.id ?? "");
    const model = able.find((each) => each.id === id);
    const offered = id && !model ? [{ id, state: models ? "gone" : "loaded" }, ...able] : able;
    const label = (each) => (stateOf(each) === "loaded" ? each.id : `${each.id} (${stateOf(each)})`);
    keepOptions(this.select, offered.map((each) => [each.id, label(each)]), id);
    return model;
  }
}
