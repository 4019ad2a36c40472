// What a job was asked, as {role, text} turns, whichever dialect made it.

import { number } from "../drawing/wording.js";

export function turnsOf({ request, inputs }) {
  if (inputs) return inputsOf(request, inputs);
  const system = request.instructions ?? request.system;
  const asked = request.messages ?? request.input ?? request.prompt ?? request.text_input ?? "";
  const isChat = Array.isArray(asked) && asked.some((item) => item?.role ?? item?.type);
  const alone = "input" in request || "messages" in request ? "user" : "prompt";
  return [
    ...(system ? [{ role: "system", text: textOf(system) }] : []),
    ...(isChat ? asked.flatMap((item) => turnsIn(item)) : [{ role: alone, text: textOf(asked) }]),
  ];
}

/** Of an embedding or a reranking job, the server keeps only the start of the first few texts. */
function inputsOf({ query }, { excerpts, total }) {
  const role = (index) => `${query ? "document" : "input"} ${index + 1} of ${number(total)}`;
  const turns = excerpts.map((text, index) => ({ role: role(index), text }));
  return query ? [{ role: "query", text: query }, ...turns] : turns;
}

/** The turns of a message, of one of its parts, or of an item of the Responses API. */
function turnsIn(item, role = item.role) {
  const call = item.function ?? item;
  if (["function", "function_call", "tool_use"].includes(item.type) || item.function) {
    const given = call.arguments ?? JSON.stringify(call.input ?? {});
    return [{ role: "tool call", text: `${call.name}(${textOf(given)})` }];
  }
  if (["function_call_output", "tool_result"].includes(item.type) || item.role === "tool") {
    return [{ role: "tool result", text: textOf(item.output ?? item.content) }];
  }
  if (["reasoning", "thinking"].includes(item.type)) {
    return [{ role: "reasoning", text: textOf(item.thinking ?? item.content ?? item.summary) }];
  }
  if (item.type === "item_reference") return [{ role: "earlier item", text: item.id }];
  if (!item.role) return [{ role: role ?? item.type, text: textOf(item) }];
  const parts = [item.content ?? [], item.tool_calls ?? []].flat().filter(Boolean);
  return parts.flatMap((part) => turnsIn(part, role));
}

function textOf(value) {
  if (Array.isArray(value)) return value.map(textOf).join(typeof value[0] === "number" ? " " : "\n");
  if (["image", "image_url", "input_image"].includes(value?.type)) return "[An image]";
  if (typeof value !== "object") return String(value ?? "");
  return value?.text ?? value?.refusal ?? (value ? JSON.stringify(value) : "");
}
