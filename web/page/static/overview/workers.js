// The models, and the workers, each with its engine, slots and memory.

import { find, make } from "../drawing/elements.js";
import { bytes, counted, dotted, number, time } from "../drawing/wording.js";
import { stateOf } from "../server/state.js";

const engineOf = ({ engine }) => ({ builtin: "built-in engine", vllm: "vLLM" })[engine] ?? engine;

export function drawModels(models, workers) {
  const items = models.map((model) => {
    const own = workers.filter((worker) => worker.model === model.id);
    const facts = [
      own.length ? counted(own.length, "worker") : stateOf(model),
      ...new Set(own.map(engineOf)),
      model.takes_images && "takes images",
      model.default && "the default",
    ];
    return make("li", {}, make("h3", {}, model.id), make("p", { className: "faint" }, dotted(facts)));
  });
  const none = make("li", { className: "faint" }, "None has been served yet.");
  find("#models").replaceChildren(...(items.length ? items : [none]));
}

export function drawWorkers(live, missing) {
  const items = [...live.map(drawLive), ...missing.map(drawMissing)];
  const none = make("li", { className: "faint" }, "None is up. One may be loading its model.");
  find("#workers").replaceChildren(...(live.length ? [] : [none]), ...items);
}

function drawLive(worker) {
  const memory = { weights: worker.weights_bytes, KV: worker.kv_bytes, RAM: worker.memory_bytes };
  const sizes = Object.entries(memory)
    .filter(([, size]) => size)
    .map(([name, size]) => `${bytes(size)} ${name}`.replaceAll(" ", "\u00a0"));
  return make(
    "li",
    {},
    make("h3", {}, `${worker.id} on ${worker.device}`),
    make("p", { className: "faint" }, dotted([worker.model, engineOf(worker)])),
    gauge("Slots", worker.running, worker.concurrency),
    ...(worker.kv_tokens ? [gauge("KV pool", worker.kv_tokens_used, worker.kv_tokens)] : []),
    make("p", { className: "faint" }, dotted(sizes)),
  );
}

function drawMissing({ id, seen_at }) {
  const note = make("p", { className: "badge failed" }, `Missing since ${time(seen_at)}`);
  return make("li", {}, make("h3", {}, id), note);
}

function gauge(name, value, max) {
  const figures = make("span", { className: "faint" }, `${number(value)} / ${number(max)}`);
  return make("label", {}, name, make("progress", { max, value }), figures);
}
