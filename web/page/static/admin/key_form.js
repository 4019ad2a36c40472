// The dialog that makes a key or changes one, and shows a new key's secret once.

import { onPress } from "../drawing/actions.js";
import { copyButton } from "../drawing/copy.js";
import { find, make, write } from "../drawing/elements.js";
import { client, takeFirstKey, user } from "../server/key.js";

const MIB = 2 ** 20;

const dialog = find("#key-editor");
const [form, made] = [find("form", dialog), find("#key-made")];
const [secret, problem] = [find("code", made), find(".error", form)];
const fields = form.elements;
// The `key` that is changed, the form's values `before`, and what to call `after` a change.
let editing;

/** Without a key, it makes one. */
export async function editKey(key, after) {
  const { data } = await client.request("/v1/models?all=true", { retry: false });
  const isFirst = !(await user).keys_required;
  form.reset();
  fill(key ?? { admin: isFirst }, data);
  // The first key shuts out all who have none, so it must be the admin's own.
  fields.admin.disabled = isFirst;
  find("#key-limits").hidden = isFirst;
  find("#first-key").hidden = !isFirst;
  write(find("h2", form), key ? "Change a key" : "Make a key");
  write(fields.save, key ? "Save" : "Make it");
  write(problem, "");
  [form.hidden, made.hidden] = [false, true];
  editing = { key, isFirst, after, before: key ? values() : {} };
  dialog.showModal();
}

function fill(key, models) {
  for (const name of ["name", "tokens_per_day", "max_jobs"]) fields[name].value = key[name] ?? "";
  fields.admin.checked = key.admin;
  fields.highest_priority.value = key.highest_priority ?? "high";
  fields.max_storage.value = Number.isInteger(key.max_storage) ? Number((key.max_storage / MIB).toPrecision(6)) : "";
  // Sweden writes a date as the field takes it.
  fields.expires_at.value = key.expires_at ? new Date(1000 * key.expires_at).toLocaleDateString("sv") : "";
  const names = new Set([...models.map(({ id }) => id), ...(key.models ?? [])]);
  const choice = (value) => {
    const box = make("input", { type: "checkbox", name: "models", value, checked: key.models?.includes(value) });
    return make("label", { className: "switch" }, box, value);
  };
  find("#key-models").replaceChildren(...[...names].map(choice));
}

/** As the API takes them, where null is no limit. */
function values() {
  const figure = (name, unit = 1) => (fields[name].value ? Math.round(fields[name].value * unit) : null);
  const [lastDay, models] = [fields.expires_at.value, new FormData(form).getAll("models")];
  return {
    name: fields.name.value.trim(),
    admin: fields.admin.checked,
    tokens_per_day: figure("tokens_per_day"),
    max_jobs: figure("max_jobs"),
    max_storage: figure("max_storage", MIB),
    highest_priority: fields.highest_priority.value,
    models: models.length ? models : null,
    expires_at: lastDay ? new Date(`${lastDay}T23:59:59`).toISOString() : null,
  };
}

async function save() {
  const { key, before, isFirst, after } = editing;
  // Only what was changed is sent, since the form rounds a size and a time.
  const changed = Object.entries(values()).filter(([name, value]) => JSON.stringify(value) !== JSON.stringify(before[name]));
  const how = { method: key ? "PATCH" : "POST", body: JSON.stringify(Object.fromEntries(changed)), retry: false };
  const send = () => client.request(key ? `/v1/keys/${key.id}` : "/v1/keys", how).catch(reword);
  const answer = await (isFirst ? takeFirstKey(send) : send());
  after();
  if (key) return dialog.close();
  write(find("h2", made), `The key “${answer.name}”`);
  write(secret, answer.key);
  [form.hidden, made.hidden] = [true, false];
  // It may have been closed meanwhile, and the secret comes only once.
  if (!dialog.open) dialog.showModal();
  find("button", made).focus();
}

function reword(error) {
  if (error.param === "expires_at") throw new Error("The last day must be today or later, within 100 years.");
  throw error;
}

onPress(fields.save, problem, async () => form.reportValidity() && save());
find(".row", made).prepend(Object.assign(copyButton("Copy", () => secret.textContent), { className: "primary" }));
for (const each of dialog.querySelectorAll("[name=close]")) each.addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => {
  // The whole page then starts again as the new key's.
  if (editing.isFirst && secret.textContent) location.reload();
  write(secret, "");
});
