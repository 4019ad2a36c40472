// The models, for an admin: adding one, its download, and loading, unloading and removing it.

import { actionBar, offerActions, onPress } from "../drawing/actions.js";
import { badge, find, make, titleRow, write } from "../drawing/elements.js";
import { bytes, counted, dotted, number, time } from "../drawing/wording.js";
import { client } from "../server/key.js";
import { watchList } from "../server/listing.js";
import { stateOf } from "../server/state.js";
import { forAdmins } from "./access.js";

// An unload is answered once the model's workers have stopped.
const PATIENCE_MS = 60_000;
const KINDS = { loaded: "ok", loading: "queued", downloading: "queued" };
const TASKS = { generate: "writes text", embed: "makes embeddings", rerank: "reranks" };

const form = find("#add-model");
let refresh;

export const showModels = forAdmins((signal) => {
  const read = async (how) => {
    const { data } = await client.request("/v1/models?all=true", how);
    // By name, since a row that moves would take the focus with it.
    return data.sort((one, other) => one.id.localeCompare(other.id));
  };
  refresh = watchList(find("#model-list"), signal, { read, newRow, update, none: "There is no model yet." });
});

async function send(method, path, body) {
  await client.request(path, { method, body: JSON.stringify(body), retry: false, stallMs: PATIENCE_MS });
  await refresh();
}

function newRow({ id }) {
  const path = `/v1/models/${encodeURIComponent(id)}`;
  const load = () => send("POST", `${path}/load`);
  return make(
    "li",
    {},
    titleRow(id),
    make("progress", { ariaLabel: "Download" }),
    make("p", { className: "faint" }),
    make("p", { className: "reason" }),
    actionBar({
      Load: load,
      "Try again": load,
      Unload: () => send("POST", `${path}/unload`),
      "Make it the default": () => send("POST", "/v1/default_model", { model: id }),
      Remove: async () => confirm(`Remove ${id}? Jobs that wait for it will fail.`) && send("DELETE", path),
    }),
  );
}

function update(row, model) {
  const { state, on_demand: isOnDemand, size_bytes: size } = model;
  const hasRun = model.served_at > 0;
  const isDownloading = state === "downloading";
  badge(find(".badge", row), KINDS[state] ?? state, stateOf(model));
  Object.assign(find("progress", row), { hidden: !isDownloading, max: size || 1, value: model.downloaded_bytes });
  const facts = [
    hasRun && TASKS[model.task],
    model.takes_images && "takes images",
    model.max_model_len && `a context of ${number(model.max_model_len)} tokens`,
    size && (isDownloading ? `${bytes(model.downloaded_bytes)} of ${bytes(size)}` : `${bytes(size)} of files`),
    model.memory_bytes && `${bytes(model.memory_bytes)} in memory`,
    model.queued && `${counted(model.queued, "job")} waiting`,
    model.unloads_at && `unloads at ${time(model.unloads_at)}`,
    model.default && "the default",
    !isOnDemand && model.workers && "its workers are started and stopped on their own machines",
  ];
  write(find(".faint", row), dotted(facts));
  write(find(".reason", row), model.reason ?? "");
  find(".reason", row).classList.toggle("error", state === "failed");
  offerActions(row, {
    Load: isOnDemand && state === "unloaded",
    "Try again": isOnDemand && state === "failed",
    Unload: isOnDemand && state === "loaded",
    "Make it the default": hasRun && model.task === "generate" && !model.default && state !== "failed",
    Remove: isOnDemand || !model.workers,
  });
}

onPress(find("button", form), find(".error", form), async () => {
  if (!form.reportValidity()) return;
  const given = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  const options = Object.fromEntries(given.filter(([, value]) => value));
  // People copy a model's address from their browser.
  options.model = options.model?.replace(/^(https?:\/\/)?(huggingface|hf)\.co\/([^/]+\/[^/?#]+).*/, "$3");
  await send("POST", "/v1/models", options);
  form.reset();
});
