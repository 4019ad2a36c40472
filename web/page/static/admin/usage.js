// The tokens that were used, by day. An admin sees every key's, and any other user their own.

import { onPress, saveFile } from "../drawing/actions.js";
import { find, keepOptions, write } from "../drawing/elements.js";
import { grid } from "../drawing/grid.js";
import { counted, number } from "../drawing/wording.js";
import { explain } from "../server/errors.js";
import { client } from "../server/key.js";
import { poll } from "../server/poll.js";
import { dailyBars } from "./bars.js";
import { drawBudget } from "./budget.js";

const EVERY_MS = 10_000;
const DAY_MS = 86_400_000;
const MAX_ROWS_SHOWN = 500;
const HEADS = ["Day", "Key", "Prompt tokens", "Answer tokens", "Cached tokens", "Jobs", "Model"];

const form = find("#usage-filter");
const { days, key, model } = form.elements;
const problem = find("#usage-error");
let report = null; // the `days` of the period, its `rows` for every key and model, and if for an `admin`
let turn = 0;

export const showUsage = (signal) => poll(look, EVERY_MS, signal);

const nameOf = (row) => row.key_name ?? row.key ?? "no key";

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;

async function look() {
  const own = ++turn;
  const ask = (path) => client.request(path, { retry: false });
  try {
    const current = await ask("/v1/keys/current");
    // The days are the server's, whatever this machine's clock says.
    const before = (_, i) => new Date(1000 * current.today.resets_at - (days.value - i) * DAY_MS);
    const period = Array.from({ length: days.value }, before).map((day) => day.toISOString().slice(0, 10));
    const { data } = await ask(`/v1/usage?start=${period[0]}&end=${period.at(-1)}`);
    if (own !== turn) return;
    write(problem, "");
    find("#own-budget").hidden = !current.id;
    drawBudget(find("#own-budget"), current);
    const found = { days: period, rows: data, admin: current.admin };
    if (JSON.stringify(found) === JSON.stringify(report)) return;
    report = found;
    offer(key, data.filter((row) => row.key).map((row) => [row.key, nameOf(row)]));
    offer(model, data.map((row) => [row.model, row.model]));
    draw();
  } catch (error) {
    if (own === turn) write(problem, explain(error));
  }
}

/** A choice stays, even in a period in which it has used nothing. */
function offer(select, choices) {
  keepOptions(select, [...[...select.options].map(({ value, text }) => [value, text]), ...choices]);
}

function draw() {
  const rows = report.rows.filter((row) => [key, model].every(({ name, value }) => !value || row[name] === value));
  const seriesOf = report.admin && !key.value ? nameOf : (row) => row.model;
  const points = rows.map((row) => ({ day: row.day, name: seriesOf(row), value: tokensOf(row) }));
  const cells = (row) => [row.day, nameOf(row), row.prompt_tokens, row.completion_tokens, row.cached_tokens, row.jobs, row.model];
  const newest = [...rows].sort((one, other) => other.day.localeCompare(one.day)).slice(0, MAX_ROWS_SHOWN);
  const drawn = rows.length ? [dailyBars(report.days, points), grid("Usage", HEADS, newest.map(cells))] : [];
  find("#usage-report").replaceChildren(...drawn);
  const total = (pick) => rows.reduce((sum, row) => sum + pick(row), 0);
  const sentences = [
    `${counted(total(tokensOf), "token")} in ${counted(total((row) => row.jobs), "job")}. Days are in UTC.`,
    rows.length > MAX_ROWS_SHOWN && `The table has the newest ${number(MAX_ROWS_SHOWN)} rows, and the CSV file all.`,
  ];
  write(find("#usage-total"), rows.length ? sentences.filter(Boolean).join(" ") : "Nothing was used in this period.");
}

form.addEventListener("input", ({ target }) => (target === days || !report ? look() : draw()));
onPress(find("button", form), problem, async () => {
  if (!report) return;
  const period = { start: report.days[0], end: report.days.at(-1) };
  const query = new URLSearchParams({ ...period, key: key.value, model: model.value, format: "csv" });
  const file = await client.download(`/v1/usage?${query}`);
  saveFile([file], file.name);
});
