// The preview: all that the first rows send to the model.

import { find, make } from "../drawing/elements.js";
import { dotted } from "../drawing/wording.js";

const ROLES = { system: "Instructions", assistant: "An earlier answer" };
const SETTINGS = {
  model: (name) => `Answered by ${name}`,
  max_tokens: (count) => `at most ${count} tokens`,
  temperature: (value) => `temperature ${value}`,
  response_format: () => "each answer must have the fields",
};

let pictures = []; // their URLs

/** What all of the rows send alike is shown once, above them. */
export function drawSent(requests, images) {
  pictures.forEach(URL.revokeObjectURL);
  pictures = [];
  const isAlike = (pick) => new Set(requests.map((each) => JSON.stringify(pick(each)))).size === 1;
  const [first] = requests;
  const sharesSystem = isAlike((each) => each.messages[0]) && first.messages[0]?.role === "system";
  const sharesSettings = isAlike((each) => each.settings);
  find("#shared").replaceChildren(
    ...(sharesSettings ? drawSettings(first.settings) : []),
    ...(sharesSystem ? drawMessage(first.messages[0]) : []),
  );
  const rows = requests.map((request) =>
    make(
      "li",
      {},
      ...request.images.map((name) => drawImage(name, images?.get(name))),
      ...request.messages.slice(sharesSystem ? 1 : 0).flatMap(drawMessage),
      ...(sharesSettings ? [] : drawSettings(request.settings)),
    ),
  );
  find("#prompts").replaceChildren(...rows);
}

function drawMessage({ role, text }) {
  const said = text ? [make("p", { className: "text" }, text)] : [];
  if (["user", "prompt"].includes(role)) return said;
  return [make("p", { className: "faint" }, Object.hasOwn(ROLES, role) ? ROLES[role] : role), ...said];
}

function drawSettings(settings) {
  const words = ([name, value]) => (Object.hasOwn(SETTINGS, name) ? SETTINGS[name](value) : `${name}: ${value}`);
  const line = dotted(Object.entries(settings).map(words));
  return line ? [make("p", { className: "faint" }, line)] : [];
}

function drawImage(name, blob) {
  const caption = make("p", { className: "faint" }, name);
  if (!blob) return caption;
  pictures.push(URL.createObjectURL(blob));
  return make("div", { className: "row" }, make("img", { src: pictures.at(-1), alt: "" }), caption);
}
