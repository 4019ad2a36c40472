// The list of jobs, newest first. Its filters and its page are in the address.

import { watchBatches } from "../batches/batches.js";
import { badge, find, keepRows, make, write } from "../drawing/elements.js";
import { counted, time } from "../drawing/wording.js";
import { explain } from "../server/errors.js";
import { client } from "../server/key.js";
import { poll } from "../server/poll.js";
import { turnsOf } from "./transcript.js";

const EVERY_MS = 1500;
// A search reads many jobs, so it is repeated less often.
const SEARCH_EVERY_MS = 10_000;
const GIST_CHARACTERS = 200;

const list = find("#job-list");
const form = find("#job-filter");
const note = find("#jobs-note");
let place = new URLSearchParams(); // status, search, and each newer page's end as an `after`
let next = null;

export function showJobs(signal, _path, query) {
  // A batch's jobs are erased as they end, so only its own row shows how far it is.
  watchBatches(find("#jobs"), signal);
  place = query;
  const [status, search] = ["status", "search"].map((name) => query.get(name) ?? "");
  form.elements.status.value = status;
  form.elements.search.value = search;
  find("#older").disabled = true;
  find("#newer").disabled = !query.has("after");
  const asked = new URLSearchParams({ status, search, after: query.getAll("after").at(-1) ?? "" });
  poll(() => refresh(asked, signal), search ? SEARCH_EVERY_MS : EVERY_MS, signal);
}

async function refresh(asked, signal) {
  try {
    const page = await client.request(`/v1/jobs?${asked}`, { retry: false, signal });
    keepRows(list, page.data, newRow, update);
    next = page.next_after;
    const nothing = page.has_more ? "None of these jobs matches. Older ones may." : "No such jobs.";
    write(note, page.data.length ? "" : nothing);
    find("#older").disabled = !page.has_more;
    list.classList.remove("old");
  } catch (error) {
    if (signal.aborted) return;
    list.classList.add("old");
    write(note, `${explain(error)}${list.hasChildNodes() ? " This list is out of date." : ""}`);
  }
}

function update(row, job) {
  const position = job.queue_position ? ` #${job.queue_position}` : "";
  badge(find(".badge", row), job.status, job.status + position);
  const tokens = counted(job.usage.completion_tokens, "token");
  write(find(".faint", row), `${tokens} · ${time(job.created_at)}`);
}

function newRow(job) {
  const gist = turnsOf(job).at(-1)?.text.slice(0, GIST_CHARACTERS) || job.id;
  const cells = [["badge"], ["gist", gist], ["faint"]].map(([className, text = ""]) =>
    make("span", { className }, text),
  );
  return make("li", { id: job.id }, make("a", { href: `#/jobs/${job.id}` }, ...cells));
}

function go(pairs) {
  const query = String(new URLSearchParams(pairs.filter(([, value]) => value)));
  location.hash = query ? `/jobs?${query}` : "/jobs";
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  go([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
});
form.elements.status.addEventListener("change", () => form.requestSubmit());
find("#newer").addEventListener("click", () => go([...place].slice(0, -1)));
find("#older").addEventListener("click", () => go([...place, ["after", next]]));
