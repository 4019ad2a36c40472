// The chat. Each turn is saved before it is sent, so a reload finds its job again.

import { newIdempotencyKey } from "../../client.js";
import { Answer } from "../answer/answer.js";
import { find, make, write } from "../drawing/elements.js";
import { keepAtEnd } from "../drawing/scrolling.js";
import { explain } from "../server/errors.js";
import { client, keyMark } from "../server/key.js";
import { persist } from "../server/poll.js";
import { savedChat } from "../server/saved.js";

const OPTIONS = ["model", "max_tokens", "temperature", "system"];

const form = find("#ask");
const fields = form.elements;
const log = find("#turns");
const retry = make("button", { type: "button", className: "small" }, "Retry");
// A turn is {question, body, idempotencyKey, jobId}, and has {text, note} once it is over.
const saved = savedChat.read();
const chat = saved && (saved.keyMark ?? null) === keyMark ? saved : { turns: [], options: {} };
let current = null; // {turn, answer, controller}

export function offerModels(models) {
  const names = models.map(({ model }) => model);
  if (String(names) === String([...fields.model.options].map(({ value }) => value))) return;
  fields.model.replaceChildren(...names.map((name) => new Option(name, name)));
  const live = models.filter((each) => each.workers || each.default);
  const likely = live.length ? live : models;
  const usual = (likely.find((each) => each.default) ?? likely[0])?.model;
  fields.model.value = names.includes(chat.options.model) ? chat.options.model : usual;
}

export function showChat() {
  log.scrollTop = log.scrollHeight;
  fields.message.focus({ preventScroll: true });
}

function save() {
  savedChat.write(Object.assign(chat, { keyMark, draft: fields.message.value }));
}

function bodyFor(question) {
  const { model, max_tokens, temperature, system, raw } = fields;
  const body = {
    model: model.value || null,
    max_tokens: max_tokens.value ? Number(max_tokens.value) : null,
    temperature: temperature.value ? Number(temperature.value) : null,
  };
  if (raw.checked) return { ...body, prompt: question };
  const messages = system.value ? [{ role: "system", content: system.value }] : [];
  for (const turn of chat.turns) {
    messages.push({ role: "user", content: turn.question });
    if (turn.text) messages.push({ role: "assistant", content: turn.text });
  }
  messages.push({ role: "user", content: question });
  return { ...body, messages, truncation: chat.dropsOldTurns ? "auto" : null };
}

function ask(question) {
  const turn = { question, body: bodyFor(question), idempotencyKey: newIdempotencyKey() };
  chat.turns.push(Object.assign(turn, { isPlain: fields.raw.checked }));
  complain("");
  run(turn, draw(turn), false);
  showChat();
}

function draw(turn) {
  const answer = new Answer(turn);
  log.append(make("div", { className: "text asked" }, turn.question), answer.element);
  return answer;
}

function removeLastTurn() {
  log.lastChild.remove();
  log.lastChild.remove();
  return chat.turns.pop();
}

function complain(message, isTooLong = false) {
  write(find("#chat-error"), message);
  find("#too-long").hidden = !isTooLong;
  find("#drop-turns").hidden = chat.dropsOldTurns || !chat.turns.length;
}

/** Send and Stop keep their places, so that a double click on one never reaches the other. */
function setCurrent(value) {
  current = value;
  const hadFocus = [fields.send, fields.stop, retry].includes(document.activeElement);
  fields.send.disabled = Boolean(current);
  fields.stop.disabled = !current;
  if (current || !log.lastChild) retry.remove();
  else log.lastChild.lastChild.append(retry);
  if (hadFocus) fields.message.focus();
  save();
}

async function run(turn, answer, wasSent) {
  const controller = new AbortController();
  const { signal } = controller;
  setCurrent({ turn, answer, controller });
  answer.isStopping = Boolean(turn.isStopped);
  try {
    turn.jobId ??= await submit(turn, answer, wasSent);
    delete turn.body;
    save();
    answer.linkTo(turn.jobId);
    if (turn.isStopped) answer.stop(turn.jobId);
    await answer.follow(turn.jobId, { signal });
  } catch (error) {
    if (signal.aborted) return;
    if (!turn.jobId) return takeBack(error);
    answer.say(explain(error), true);
  }
  Object.assign(turn, answer.outcome);
  setCurrent(null);
}

/** A request that may have made a job is sent until it is answered, so the job can be cancelled. */
async function submit(turn, answer, mayHaveJob) {
  const onRetry = (error) => {
    mayHaveJob ||= error.status !== 429;
    if (turn.isStopped && !mayHaveJob) throw error;
    answer.say(`${explain(error)} Trying again…`);
  };
  const how = { idempotencyKey: turn.idempotencyKey, onRetry };
  answer.say("Sending…");
  return (await persist(() => client.submit(turn.body, how), onRetry)).id;
}

/** A message that was refused goes back in the box, so that it is not lost. */
function takeBack(error) {
  const { question, isStopped } = removeLastTurn();
  fields.message.value = [question, fields.message.value].filter(Boolean).join("\n");
  if (error.code !== "context_length_exceeded") complain(isStopped ? "" : explain(error));
  else if (chat.turns.length && !chat.dropsOldTurns) complain(explain(error), true);
  else complain("The model has no room for this message and its answer. Shorten it, or Max tokens.");
  setCurrent(null);
}

function stop() {
  if (!current) return;
  current.turn.isStopped = true;
  current.answer.stop(current.turn.jobId);
  save();
}

function startAnew() {
  stop();
  current?.controller.abort();
  Object.assign(chat, { turns: [], dropsOldTurns: false });
  log.replaceChildren();
  complain("");
  setCurrent(null);
  showChat();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = fields.message.value;
  if (current || !question.trim()) return;
  fields.message.value = "";
  ask(question);
});
form.addEventListener("input", () => {
  for (const name of OPTIONS) chat.options[name] = fields[name].value;
  chat.options.raw = fields.raw.checked;
  save();
});
// A field in a closed section could not show what is wrong with it.
find("details", form).addEventListener("invalid", (e) => (e.currentTarget.open = true), true);
fields.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
addEventListener("keydown", (event) => {
  const isOurs = !find("#chat").hidden && !find("dialog[open]");
  if (event.key === "Escape" && !event.isComposing && isOurs) stop();
});
fields.stop.addEventListener("click", stop);
fields["new-chat"].addEventListener("click", startAnew);
find("#start-anew").addEventListener("click", startAnew);
find("#drop-turns").addEventListener("click", () => {
  chat.dropsOldTurns = true;
  form.requestSubmit();
});
retry.addEventListener("click", () => ask(removeLastTurn().question));

keepAtEnd(log);
for (const name of OPTIONS) fields[name].value = chat.options[name] ?? "";
fields.raw.checked = Boolean(chat.options.raw);
fields.message.value = chat.draft ?? "";
const last = { turn: chat.turns.at(-1), answer: chat.turns.map(draw).at(-1) };
if (last.turn && last.turn.note === undefined) run(last.turn, last.answer, true);
else setCurrent(null);
