// The batches, each with its progress and what can be done with it.

import { actionBar, offerActions, saveFile } from "../drawing/actions.js";
import { badge, find, make, titleRow, write } from "../drawing/elements.js";
import { client } from "../server/key.js";
import { watchList } from "../server/listing.js";
import { firstAnswers } from "./answers.js";
import { runRest } from "./calls.js";
import { countRows, factsOf, failureOf, isOfTable, isOpen, nameOf, statusOf, waitOf } from "./standing.js";

const PAGE = 100;
// A batch's files expire with it, so one that is missing was deleted.
const DELETED =
  "Its results were deleted from the server. The command “tokenspool batch” does that once it has saved them.";

/**
 * Keep a list up to date with the newest batches that `isShown` picks. The batch that is `named`
 * gets the focus, and the button `more` adds a page of older ones.
 */
export function watchBatches(card, signal, { isShown = isOpen, none, named, more } = {}) {
  let pages = 1;
  const read = async (how) => {
    const batches = [];
    let page = { last_id: "", has_more: true };
    for (let n = 0; n < pages && page.has_more; n++) {
      page = await client.request(`/v1/batches?limit=${PAGE}&after=${page.last_id}`, how);
      batches.push(...page.data);
    }
    if (more) more.hidden = !page.has_more;
    return batches.filter(isShown);
  };
  more?.addEventListener("click", () => (pages++, refresh()), { signal });
  const refresh = watchList(find(".batches", card), signal, {
    read,
    none,
    newRow: (batch) => newRow(batch, (id) => ((named = id), refresh())),
    update(row, batch) {
      update(row, batch);
      if (batch.id !== named) return;
      named = null;
      row.focus();
    },
  });
  return refresh;
}

function newRow(batch, refresh) {
  const answers = make("div", {});
  const call = (method, verb = "") => client.request(`/v1/batches/${batch.id}${verb}`, { method, retry: false });
  const steer = async (verb) => update(row, await call("POST", `/${verb}`));
  const goOn = async () => refresh((await runRest(batch)).id);
  const remove = async () => (await call("DELETE")) && refresh();
  const row = make(
    "li",
    { tabIndex: -1 },
    titleRow(nameOf(batch)),
    make("progress", { ariaLabel: "Progress" }),
    make("p", { className: "faint" }),
    make("p", { className: "wait" }),
    make("p", { className: "error" }),
    actionBar({
      Pause: () => steer("pause"),
      Resume: () => steer("resume"),
      Cancel: async () => confirm("Cancel it? The answers so far are kept.") && steer("cancel"),
      Download: () => download(row.batch),
      "First answers": async () =>
        answers.replaceChildren(...(answers.hasChildNodes() ? [] : [await firstAnswers(batch)])),
      "Run the rest": goOn,
      "Retry the failed rows": goOn,
      Delete: async () => confirm(`Delete “${nameOf(batch)}”, with its file and its answers?`) && remove(),
    }),
    answers,
  );
  return row;
}

function update(row, batch) {
  const { total, done, failed, pending } = countRows(batch);
  const canSteer = isOpen(batch) && batch.status !== "cancelling";
  const canGoOn = isOfTable(batch) && !isOpen(batch);
  row.batch = batch;
  badge(find(".badge", row), ...statusOf(batch));
  Object.assign(find("progress", row), { max: total || 1, value: done });
  write(find(".faint", row), factsOf(batch));
  write(find(".wait", row), waitOf(batch));
  write(find(".error", row), failureOf(batch));
  offerActions(row, {
    Pause: canSteer && !batch.paused_at,
    Resume: canSteer && batch.paused_at,
    Cancel: canSteer,
    Download: done + failed > 0,
    "First answers": isOfTable(batch) && done + failed > 0,
    "Run the rest": canGoOn && pending,
    "Retry the failed rows": canGoOn && !pending && failed,
    Delete: !isOpen(batch),
  });
}

async function download(batch) {
  const files = [batch.output_file_id, batch.error_file_id].filter(Boolean);
  const paths = isOfTable(batch)
    ? [`/v1/tables/batches/${batch.id}/results`]
    : files.map((id) => `/v1/files/${id}/content`);
  const parts = await Promise.all(paths.map((path) => client.download(path))).catch((error) => {
    throw error.code === "file_not_found" ? new Error(DELETED) : error;
  });
  saveFile(parts, `${nameOf(batch).replace(/\.\w+$/, "")}-results${/\.\w+$/.exec(parts[0].name)}`);
}
