// The workers, each with its slots and memory.

import { find, make } from "./elements.js";
import { bytes, number, time } from "./wording.js";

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
    make("p", { className: "faint" }, worker.model),
    gauge("Slots", worker.running, worker.concurrency),
    ...(worker.kv_tokens ? [gauge("KV pool", worker.kv_tokens_used, worker.kv_tokens)] : []),
    make("p", { className: "faint" }, sizes.join(" · ")),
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
