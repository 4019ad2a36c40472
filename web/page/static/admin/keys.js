// The API keys, for an admin: each with its limits and what it has used today.

import { actionBar, offerActions, onPress } from "../drawing/actions.js";
import { badge, find, make, titleRow, write } from "../drawing/elements.js";
import { bytes, counted, dotted, time } from "../drawing/wording.js";
import { client, user } from "../server/key.js";
import { watchList } from "../server/listing.js";
import { forAdmins } from "./access.js";
import { drawBudget } from "./budget.js";
import { editKey } from "./key_form.js";

const NONE = "There is no key yet, so none is needed. Make the first one to let other people in.";
const KINDS = { active: "ok", expired: "paused" };

let refresh, ownId;

export const showKeys = forAdmins(async (signal) => {
  const { id, keys_required: areRequired } = await user;
  ownId = id;
  const read = async (how) => (await client.request("/v1/keys", how)).data.reverse();
  const none = areRequired ? "There is no key yet but the one that the server was started with." : NONE;
  refresh = watchList(find("#key-list"), signal, { read, newRow, update, none });
});

function newRow({ id }) {
  const revoke = async () => {
    const whose = id === ownId ? " It is the key that you are using." : "";
    if (!confirm(`Revoke “${row.key.name}”? It stops working at once, and for good.${whose}`)) return;
    await client.request(`/v1/keys/${id}`, { method: "DELETE", retry: false });
    await refresh();
  };
  const row = make(
    "li",
    {},
    titleRow(""),
    make("p", { className: "faint" }),
    make("div", { className: "budget" }, make("progress", { ariaLabel: "Budget used" }), make("p", { className: "faint" })),
    actionBar({ Change: () => editKey(row.key, refresh), Revoke: revoke }),
  );
  return row;
}

function update(row, key) {
  const isRevoked = key.status === "revoked";
  row.key = key;
  write(find("h3", row), key.name);
  badge(find(".badge", row), KINDS[key.status] ?? key.status, key.status);
  const facts = [
    key.id === ownId && "yours",
    key.admin && "admin",
    `made ${time(key.created_at)}`,
    ...(isRevoked ? [`revoked ${time(key.revoked_at)}`] : limitsOf(key)),
  ];
  write(find(".faint", row), dotted(facts));
  find(".budget", row).hidden = isRevoked;
  drawBudget(find(".budget", row), key);
  offerActions(row, { Change: !isRevoked, Revoke: !isRevoked });
}

const limitsOf = (key) => [
  key.expires_at && `${key.status === "expired" ? "expired" : "expires"} ${time(key.expires_at)}`,
  key.models && `only ${key.models.join(", ")}`,
  key.max_jobs !== null && `${counted(key.max_jobs, "job")} at a time`,
  key.max_storage !== null && `${bytes(key.stored_bytes)} of ${bytes(key.max_storage)} stored`,
  key.highest_priority !== "high" && `at most ${key.highest_priority} priority`,
];

onPress(find("#make-key"), find("#keys-error"), () => editKey(null, refresh));
