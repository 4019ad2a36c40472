// What a key has used of its tokens for today.

import { find, write } from "../drawing/elements.js";
import { counted, dotted, number, time } from "../drawing/wording.js";

export function drawBudget(element, { tokens_per_day: most, today }) {
  const { used_tokens: used, reserved_tokens: reserved, resets_at: resetsAt } = today;
  const hasBudget = most !== null;
  Object.assign(find("progress", element), { hidden: !hasBudget, max: most || 1, value: most ? used : 1 });
  const facts = [
    `${number(used)} of ${counted(most, "token")} used today`,
    reserved && `${number(reserved)} held for unfinished jobs`,
    `starts again ${time(resetsAt)}`,
  ];
  const unlimited = `${counted(used, "token")} used today · no daily limit`;
  write(find("p", element), hasBudget ? dotted(facts) : unlimited);
}
