// The list of jobs, newest first. Its filters and its page are in the address.

import { watchBatches } from "../batches/batches.js";
import { badge, find, keepOptions, make, write } from "../drawing/elements.js";
import { dotted, time } from "../drawing/wording.js";
import { client, user } from "../server/key.js";
import { watchList } from "../server/listing.js";
import { models, onModels } from "../server/state.js";
import { outputOf } from "./facts.js";
import { turnsOf } from "./transcript.js";

// A search reads many jobs, so it is repeated less often.
const SEARCH_EVERY_MS = 10_000;
const GIST_CHARACTERS = 200;
const FILTERS = ["search", "status", "owner", "model", "priority"];

const form = find("#job-filter");
let place = new URLSearchParams(); // the filters, and each newer page's end as an `after`
let next = null;

export function showJobs(signal, _path, query) {
  // A batch's jobs are erased as they end, so only its own row shows how far it is.
  watchBatches(find("#jobs"), signal);
  place = query;
  offerModels();
  offer("owner", []);
  offerOwners(signal).catch(() => {});
  for (const name of FILTERS) form.elements[name].value = query.get(name) ?? "";
  find("#older").disabled = true;
  find("#newer").disabled = !query.has("after");
  const asked = new URLSearchParams([...query].filter(([name]) => FILTERS.includes(name)));
  asked.set("after", query.getAll("after").at(-1) ?? "");
  watchList(find("#job-list"), signal, {
    read: (how) => readPage(asked, how),
    newRow,
    update,
    none: query.size ? "No job on this page matches." : "There are no jobs yet.",
    ...(query.has("search") && { everyMs: SEARCH_EVERY_MS }),
  });
}

const offerModels = () => offer("model", models?.map(({ id }) => id) ?? []);

async function offerOwners(signal) {
  const keys = (await user).admin ? (await client.request("/v1/keys", { signal })).data : [];
  offer("owner", keys.map(({ name }) => name));
}

/** A filter keeps the value that the address has, even if that is not among the choices. */
function offer(name, values) {
  const select = form.elements[name];
  const ids = ["", ...values, place.get(name) ?? ""];
  keepOptions(select, ids.map((id) => [id, id || `Any ${name}`]), place.get(name) ?? "");
  select.hidden = select.length === 1;
}

async function readPage(asked, how) {
  const page = await client.request(`/v1/jobs?${asked}`, how);
  next = page.next_after;
  find("#older").disabled = !page.has_more;
  return page.data;
}

function update(row, job) {
  const position = job.queue_position ? ` #${job.queue_position}` : "";
  badge(find(".badge", row), job.status, job.status + position);
  const facts = [job.owner, job.model, `${job.priority} priority`, job.batch_id && "in a batch"];
  write(find(".facts", row), dotted([...facts, outputOf(job)]));
}

function newRow(job) {
  const gist = turnsOf(job).at(job.inputs ? 0 : -1)?.text.slice(0, GIST_CHARACTERS) || job.id;
  const texts = { badge: "", gist, faint: time(job.created_at), "faint facts": "" };
  const cells = Object.entries(texts).map(([className, text]) => make("span", { className }, text));
  const href = `#/jobs/${job.id}${job.batch_id ? `?batch=${job.batch_id}` : ""}`;
  return make("li", { id: job.id }, make("a", { href }, ...cells));
}

function go(pairs) {
  const query = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  location.hash = query ? `/jobs?${query}` : "/jobs";
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  go([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
});
form.addEventListener("change", ({ target }) => target.matches("select") && form.requestSubmit());
onModels(offerModels);
find("#newer").addEventListener("click", () => go([...place].slice(0, -1)));
find("#older").addEventListener("click", () => go([...place, ["after", next]]));
