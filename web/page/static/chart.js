// A figure and its last two minutes, as a line.

import { find, write } from "./elements.js";
import { number } from "./wording.js";

// The picture is one unit wide for each second.
const SECONDS = 120;
const HEIGHT = 40;

export class Chart {
  #points = [];

  constructor(card) {
    this.card = card;
  }

  add(time, value, remark = "") {
    const points = [...this.#points.filter(([at]) => time - at <= SECONDS), [time, value]];
    const peak = Math.max(...points.map(([, each]) => each));
    const x = (at) => SECONDS - (time - at);
    const line = points.map(([at, each]) => `${x(at)},${HEIGHT * (1 - each / (peak || 1))}`);
    const floor = [`${SECONDS},${HEIGHT}`, `${x(points[0][0])},${HEIGHT}`];
    const caption = `Peak ${number(peak)} in the last two minutes${remark}`;
    this.#points = points;
    find("polyline", this.card).setAttribute("points", line.join(" "));
    find("polygon", this.card).setAttribute("points", [...line, ...floor].join(" "));
    find("svg", this.card).setAttribute("aria-label", caption);
    write(find("strong", this.card), number(value));
    write(find("p", this.card), caption);
  }
}
