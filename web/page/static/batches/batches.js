// The batches, each with its progress and what can be done with it.

import { badge, find, keepRows, make, write } from "../drawing/elements.js";
import { duration, number, time } from "../drawing/wording.js";
import { explain } from "../server/errors.js";
import { client } from "../server/key.js";
import { poll } from "../server/poll.js";

const EVERY_MS = 1500;
const RATE_OVER_SECONDS = 60;
// Lines that start together end together, so the first few seconds say little about the rest.
const MIN_SECONDS_WATCHED = 10;
const OPEN = ["validating", "in_progress", "finalizing", "cancelling"];
// The API counts the lines that these never reached as failed.
const STOPPED = ["cancelling", "cancelled", "expired"];
const STATUSES = { validating: "queued", in_progress: "running", finalizing: "running" };

const progress = new Map(); // for each running batch, its recent [seconds, lines done]

/** Keep a list up to date with the newest batches, or only with those that are unfinished. */
export function watchBatches(card, signal, onlyOpen = false) {
  const [list, note] = [find(".batches", card), find(".batches + p", card)];
  const refresh = async () => {
    try {
      const { data } = await client.request("/v1/batches?limit=100", { retry: false, signal });
      const shown = data.filter(({ status }) => !onlyOpen || OPEN.includes(status));
      keepRows(list, shown, newRow, update);
      write(note, shown.length || onlyOpen ? "" : "There are no batches yet.");
      list.classList.remove("old");
    } catch (error) {
      if (signal.aborted) return;
      list.classList.add("old");
      write(note, list.hasChildNodes() ? `${explain(error)} These are out of date.` : "");
    }
  };
  poll(refresh, EVERY_MS, signal);
}

function newRow(batch) {
  const problem = make("p", { className: "error", role: "alert" });
  const row = make("li", {});
  const action = (name, act) => {
    const button = make("button", { type: "button", className: "small", name }, name);
    button.addEventListener("click", async () => {
      if (button.ariaBusy === "true") return;
      button.ariaBusy = true;
      write(problem, "");
      await act().catch((error) => write(problem, explain(error)));
      button.ariaBusy = false;
    });
    return button;
  };
  const steer = async (verb) => {
    const how = { method: "POST", retry: false };
    update(row, await client.request(`/v1/batches/${batch.id}/${verb}`, how));
  };
  const cancel = async () => confirm("Cancel it? The answers so far are kept.") && steer("cancel");
  row.append(
    make("div", { className: "row" }, make("h3", {}, nameOf(batch)), make("span", { className: "badge" })),
    make("progress", { ariaLabel: "Progress" }),
    make("p", { className: "faint" }),
    problem,
    make(
      "div",
      { className: "row" },
      action("Pause", () => steer("pause")),
      action("Resume", () => steer("resume")),
      action("Cancel", cancel),
      action("Download", () => download(row.batch)),
    ),
  );
  return row;
}

const nameOf = ({ id, metadata }) => (typeof metadata.name === "string" && metadata.name) || id;

function update(row, batch) {
  const { total, completed, failed } = batch.request_counts;
  const canSteer = OPEN.includes(batch.status) && batch.status !== "cancelling";
  const isPaused = canSteer && Boolean(batch.paused_at);
  const status = isPaused ? "paused" : (STATUSES[batch.status] ?? batch.status);
  const left = secondsLeft(batch.id, status === "running", completed + failed, total);
  row.batch = batch;
  badge(find(".badge", row), status);
  Object.assign(find("progress", row), { max: total || 1, value: completed + failed });
  const facts = [
    `${number(completed)} of ${number(total)} done`,
    failed && `${number(failed)} ${STOPPED.includes(status) ? "without an answer" : "failed"}`,
    left && `about ${duration(left)} left`,
    batch.errors?.data[0].message,
    `started ${time(batch.created_at)}`,
  ];
  write(find(".faint", row), facts.filter(Boolean).join(" · "));
  const offered = {
    Pause: canSteer && !isPaused,
    Resume: isPaused,
    Cancel: canSteer,
    Download: completed + failed > 0,
  };
  const hadFocus = row.contains(document.activeElement) && document.activeElement;
  for (const name in offered) find(`[name=${name}]`, row).hidden = !offered[name];
  if (hadFocus?.hidden) find("button:not([hidden])", row)?.focus();
}

function secondsLeft(id, isRunning, done, total) {
  if (!isRunning || !done) return void progress.delete(id);
  const now = performance.now() / 1000;
  const points = [...(progress.get(id) ?? []), [now, done]];
  // A slow batch keeps its older points, until there is one from before a line was done.
  while (points.length > 2 && now - points[1][0] > RATE_OVER_SECONDS && points[1][1] < done) {
    points.shift();
  }
  progress.set(id, points);
  const [then, doneThen] = points[0];
  if (done === doneThen || now - then < MIN_SECONDS_WATCHED) return;
  return Math.ceil(((total - done) * (now - then)) / (done - doneThen));
}

async function download(batch) {
  const files = [batch.output_file_id, batch.error_file_id].filter(Boolean);
  const paths = batch.metadata.table
    ? [`/v1/tables/batches/${batch.id}/results`]
    : files.map((id) => `/v1/files/${id}/content`);
  const parts = await Promise.all(paths.map((path) => client.download(path)));
  const name = `${nameOf(batch).replace(/\.\w+$/, "")}-results${/\.\w+$/.exec(parts[0].name)}`;
  const link = make("a", { href: URL.createObjectURL(new Blob(parts)), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
