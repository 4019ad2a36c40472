// Starting the form's batch: on a few rows as a trial, or on all of them.

import { newIdempotencyKey } from "../../client.js";
import { find, write } from "../drawing/elements.js";
import { client } from "../server/key.js";
import { sleep } from "../server/poll.js";
import { firstAnswers } from "./answers.js";
import { discard, post, runRest, why } from "./calls.js";
import { isOpen, waitOf } from "./standing.js";

const TRIAL_ROWS = 5;
const EVERY_MS = 500;

const section = find("#trial");
const [state, answers] = [find("p", section), find("div", section)];
let trial = null; // its `batch`, and the request that it was `asked` by
// A request that got no answer may have made a batch, so it is sent again under the same key.
const keys = new Map();

/** The form shows its trial, and the list of batches leaves it out. */
export const isTrial = ({ id }) => id === trial?.batch.id;

export const isTried = (asked) => trial?.asked === JSON.stringify(asked);

export function forgetTrial() {
  if (trial) discard(`/v1/batches/${trial.batch.id}`);
  trial = null;
  section.hidden = true;
}

/** Answers to an earlier form of the request stay on show, for comparing. */
export function markTrial(isCurrent) {
  section.classList.toggle("old", !isCurrent);
}

export async function tryRows(asked) {
  const batch = await create({ ...asked, sample: TRIAL_ROWS });
  forgetTrial();
  trial = { batch, asked: JSON.stringify(asked) };
  answers.replaceChildren();
  section.hidden = false;
  markTrial(true);
  reveal();
  follow(trial).catch((error) => isTrial(batch) && write(state, why(error)));
}

/** A finished trial of this very request becomes the batch, so that none of its rows runs again. */
export async function startBatch(asked) {
  const canGoOn = isTried(asked) && !isOpen(trial.batch) && !keys.has(JSON.stringify(asked));
  if (canGoOn && (await runRest(trial.batch).catch(unlessGone))) trial = null;
  else await create(asked);
  forgetTrial();
}

function unlessGone(error) {
  if (error.code !== "batch_not_found") throw error;
}

/** The trial is under its button, which is often at the foot of the window. */
const reveal = () => section.scrollIntoView({ block: "nearest" });

async function create(asked) {
  const body = JSON.stringify(asked);
  if (!keys.has(body)) keys.set(body, newIdempotencyKey());
  const batch = await post("/v1/tables/batches", body, { "Idempotency-Key": keys.get(body) });
  keys.delete(body);
  return batch;
}

async function follow(own) {
  while (isOpen(own.batch)) {
    const { total, completed, failed } = own.batch.request_counts;
    write(state, waitOf(own.batch) || (total ? `${completed + failed} of ${total} tried…` : "Starting…"));
    await sleep(EVERY_MS);
    if (own !== trial) return;
    own.batch = await client.request(`/v1/batches/${own.batch.id}`);
  }
  const table = await firstAnswers(own.batch);
  if (own !== trial) return;
  answers.replaceChildren(table);
  if (document.activeElement.name === "sample") reveal();
  write(state, own.batch.errors?.data[0].message ?? "If you change nothing, Start keeps these and runs the rest.");
}
