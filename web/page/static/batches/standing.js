// Where a batch stands, in rows and in words.

import { dotted, duration, number, time } from "../drawing/wording.js";
import { hindranceOf, models } from "../server/state.js";
import { reworded } from "./calls.js";

const RATE_OVER_SECONDS = 60;
// Lines that start together end together, so the first few seconds say little about the rest.
const MIN_SECONDS_WATCHED = 10;
const OPEN = ["validating", "in_progress", "finalizing", "cancelling"];
const STATUSES = { validating: "queued", in_progress: "running", finalizing: "running" };

const progress = new Map(); // for each running batch, its recent [seconds, lines done]

export const isOpen = ({ status }) => OPEN.includes(status);

export const isOfTable = ({ metadata }) => typeof metadata.table?.file_id === "string";

export function nameOf({ id, metadata, filename }) {
  return (typeof metadata.name === "string" && metadata.name) || filename || id;
}

/** A table's batch may run only some of its rows: a sample, or those that an earlier one left. */
export function countRows(batch) {
  const { request_counts: own, metadata } = batch;
  const kept = (name) => (isOfTable(batch) && Number.isInteger(metadata[name]) ? metadata[name] : null);
  const total = kept("prompts") ?? own.total;
  const [done, failed] = [(kept("answered_before") ?? 0) + own.completed, own.failed - batch.stopped];
  const cutShort = (kept("cut_short_before") ?? 0) + batch.cut_short;
  return { total, done, cutShort, failed, pending: total - done - failed };
}

/** Returns the badge's kind and text. The API calls a batch completed even if every line failed. */
export function statusOf(batch) {
  const { done, cutShort, failed, pending } = countRows(batch);
  if (batch.status === "completed" && failed) return done ? ["degraded", "ended with failures"] : ["failed"];
  if (batch.status === "completed" && pending) return ["paused", "partly run"];
  // Text that is cut short is of use, but such a row's fields stay empty.
  if (batch.status === "completed" && cutShort && batch.metadata.table?.fields) return ["degraded", "cut short"];
  if (batch.paused_at && batch.status !== "cancelling") return ["paused"];
  if (waitOf(batch)) return ["queued", "waiting"];
  return [STATUSES[batch.status] ?? batch.status];
}

export function factsOf(batch) {
  const { total, done, cutShort, failed, pending } = countRows(batch);
  const left = secondsLeft(batch);
  const facts = [
    `${number(done)} of ${number(total)} done`,
    cutShort && `${number(cutShort)} cut short by the token limit`,
    failed && `${number(failed)} failed`,
    pending && !isOpen(batch) && `${number(pending)} pending`,
    left && `about ${duration(left)} left`,
    `started ${time(batch.created_at)}${batch.owner ? ` by ${batch.owner}` : ""}`,
    batch.model,
  ];
  return dotted(facts);
}

export function waitOf({ status, paused_at, model: name, waiting_reason: reason }) {
  const model = status === "in_progress" && !paused_at && !reason && models?.find(({ id }) => id === name);
  if (model && hindranceOf(model)) return `It waits for ${name}, which ${hindranceOf(model)}.`;
  if (reason?.code !== "budget_exceeded") return reason?.message ?? "";
  const nextDay = reason.resumes_at ? `at ${time(reason.resumes_at)}, or ` : "";
  return `Its key's budget of tokens for today is used up. It goes on ${nextDay}when an admin raises the budget.`;
}

export function failureOf(batch) {
  if (batch.errors) return batch.errors.data[0].message;
  return batch.first_failure ? `The first failure: ${reworded(batch.first_failure)}` : "";
}

function secondsLeft(batch) {
  const { total, completed, failed } = batch.request_counts;
  const done = completed + failed;
  if (statusOf(batch)[0] !== "running" || !done) return void progress.delete(batch.id);
  const now = performance.now() / 1000;
  const points = [...(progress.get(batch.id) ?? []), [now, done]];
  // A slow batch keeps its older points, until there is one from before a line was done.
  while (points.length > 2 && now - points[1][0] > RATE_OVER_SECONDS && points[1][1] < done) {
    points.shift();
  }
  progress.set(batch.id, points);
  const [then, doneThen] = points[0];
  if (done === doneThen || now - then < MIN_SECONDS_WATCHED) return;
  return Math.ceil(((total - done) * (now - then)) / (done - doneThen));
}
