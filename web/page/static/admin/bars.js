// A chart with a bar for each day, in which each series has a colour.

import { make } from "../drawing/elements.js";
import { number } from "../drawing/wording.js";

// As many as there are colours. The last is shared by the smallest series.
const MAX_SERIES = 6;
const OTHERS = "all others";

const sum = (values) => values.reduce((total, each) => total + each, 0);

const shortDay = (day) =>
  new Date(day).toLocaleDateString(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

/** `points` are {day, name, value}, and those of one day and name are added up. */
export function dailyBars(days, points) {
  const series = seriesOf(points);
  const stacks = new Map(days.map((day) => [day, series.map(() => 0)]));
  for (const { day, name, value } of points) stacks.get(day)[series.findIndex(({ names }) => names.has(name))] += value;
  const top = roundedUp(Math.max(...[...stacks.values()].map(sum)));
  const bar = ([day, values]) => {
    const parts = values.flatMap((value, i) => (value ? [piece(i, value / top)] : []));
    const lines = values.flatMap((value, i) => (value ? [`${series[i].label}: ${number(value)}`] : []));
    return make("div", { title: [shortDay(day), ...lines].join("\n") }, ...parts);
  };
  const labels = (className, texts) => make("div", { className }, ...texts.map((text) => make("span", {}, text)));
  const entry = ({ label, total }, i) => make("li", {}, make("i", { className: `series-${i}` }), `${label} · ${number(total)}`);
  return make(
    "figure",
    { className: "daily faint" },
    labels("scale", [top, top / 2, 0].map(number)),
    make("div", { className: "bars", role: "img", ariaLabel: "Tokens by day. The table has the figures." }, ...[...stacks].map(bar)),
    labels("days", [days[0], days.at(-1)].map(shortDay)),
    make("ul", { className: "row" }, ...series.map(entry)),
  );
}

function piece(index, share) {
  const element = make("div", { className: `series-${index}` });
  element.style.height = `${100 * share}%`;
  return element;
}

/** The largest comes first. */
function seriesOf(points) {
  const totals = new Map();
  for (const { name, value } of points) totals.set(name, (totals.get(name) ?? 0) + value);
  const groups = [...totals.keys()].sort((one, other) => totals.get(other) - totals.get(one)).map((name) => [name]);
  if (groups.length > MAX_SERIES) groups.push(groups.splice(MAX_SERIES - 1).flat());
  return groups.map((names) => ({
    label: names.length > 1 ? OTHERS : names[0],
    names: new Set(names),
    total: sum(names.map((name) => totals.get(name))),
  }));
}

/** To an even first digit, so that the middle of the scale is a round number too. */
function roundedUp(value) {
  const step = 2 * 10 ** Math.floor(Math.log10(Math.max(1, value / 2)));
  return Math.max(1, Math.ceil(value / step)) * step;
}
