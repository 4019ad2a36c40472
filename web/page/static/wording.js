// Numbers, times and prompts as the page shows them.

export const number = (value) => Math.round(value).toLocaleString("en-US");

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function bytes(count) {
  return count >= 2 ** 30 ? `${(count / 2 ** 30).toFixed(1)} GiB` : `${number(count / 2 ** 20)} MiB`;
}

export function time(seconds) {
  const date = new Date(1000 * seconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

/** What a job was asked, as {role, text} pairs, whichever dialect made it. */
export function messagesOf({ request }) {
  const asked = request.messages ?? request.prompt ?? request.input ?? request.text_input ?? "";
  const isChat = Array.isArray(asked) && asked[0]?.role;
  return (isChat ? asked : [{ role: "user", content: asked }]).map(({ role, content }) => ({
    role,
    text: [content ?? ""].flat().map((part) => part?.text ?? part).join(" "),
  }));
}
