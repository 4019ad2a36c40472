// A figure and its last two minutes, as a line with a gap wherever nothing is known.

import { find, write } from "../drawing/elements.js";
import { number } from "../drawing/wording.js";

// The picture is one unit wide for each second.
const SECONDS = 120;
const HEIGHT = 40;

export class Chart {
  #runs = [[]]; // of [time, value]

  constructor(card) {
    this.card = card;
  }

  leaveGap() {
    this.#runs.push([]);
    write(find("strong", this.card), "");
  }

  add(time, value, remark = "") {
    this.#runs.at(-1).push([time, value]);
    const recent = this.#runs.map((run) => run.filter(([at]) => time - at <= SECONDS));
    this.#runs = recent.filter((run) => run.length);
    const peak = Math.max(...this.#runs.flat().map(([, each]) => each));
    const point = ([at, each]) => `${SECONDS - (time - at)},${HEIGHT * (1 - each / (peak || 1))}`;
    const path = (runs) => runs.map((run) => `M${run.map(point).join(" ")}`).join(" ");
    const areas = this.#runs.map((run) => [[run[0][0], 0], ...run, [run.at(-1)[0], 0]]);
    const caption = `Peak ${number(peak)} in the last two minutes${remark}`;
    find(".line", this.card).setAttribute("d", path(this.#runs));
    find(".area", this.card).setAttribute("d", path(areas));
    find("svg", this.card).setAttribute("aria-label", caption);
    write(find("strong", this.card), number(value));
    write(find("p", this.card), caption);
  }
}
