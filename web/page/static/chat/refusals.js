// Why a message was refused, with a button for each cure.

import { find, write } from "../drawing/elements.js";
import { number } from "../drawing/wording.js";
import { explain } from "../server/errors.js";

const fields = find("#ask").elements;
let sendAgain = null;

/** With null, it clears the last refusal. `again` repeats what was refused. */
export function offerCures(error, { hasHistory = false, again } = {}) {
  const [message, ...cures] = error && !error.isGivenUp ? diagnose(error, hasHistory) : [""];
  write(find("#chat-error"), message);
  for (const button of find("#cures").children) button.hidden = !cures.includes(button.id);
  sendAgain = again;
}

function diagnose(error, hasHistory) {
  if (error.code === "unsupported_content") {
    return ["This model takes no images. Remove them, or choose another model."];
  }
  if (["body_too_large", "too_many_images"].includes(error.code) && hasHistory) {
    return ["This chat and its images have grown too large to send.", "start-anew"];
  }
  if (error.code !== "context_length_exceeded") return [explain(error)];
  const context = `the model's context of ${number(/\d+/.exec(error.message)[0])} tokens`;
  if (error.param === "max_tokens" && fields.max_tokens.value) {
    const asked = `Max tokens is ${number(fields.max_tokens.value)}`;
    return [`${asked}, but ${context} has no room for so long an answer.`, "lift-limit"];
  }
  if (hasHistory && !fields.drops.checked && !fields.raw.checked) {
    return [`This chat has grown too long for ${context}.`, "drop-turns", "start-anew"];
  }
  return [`This message is too long for ${context}. Shorten it.`];
}

function cure(id, changeOption) {
  find(id).addEventListener("click", () => {
    changeOption();
    sendAgain();
  });
}

cure("#lift-limit", () => (fields.max_tokens.value = ""));
cure("#drop-turns", () => (fields.drops.checked = true));
