// The list of jobs, newest first.

import { badge, find, make, write } from "./elements.js";
import { client } from "./key.js";
import { poll } from "./poll.js";
import { counted, messagesOf, time } from "./wording.js";

const EVERY_MS = 1500;
const GIST_CHARACTERS = 200;

const list = find("#job-list");
const filter = find("#job-filter");
const cursors = []; // the last id of each newer page
let asked = 0;

export function showJobs(signal) {
  poll(refresh, EVERY_MS, signal);
}

async function refresh() {
  const query = new URLSearchParams({ status: filter.value, after: cursors.at(-1) ?? "" });
  const turn = ++asked;
  try {
    const { data, has_more } = await client.request(`/v1/jobs?${query}`, { retry: false });
    if (turn !== asked) return;
    draw(data);
    write(find("#jobs-note"), data.length ? "" : "There are no such jobs.");
    find("#older").disabled = !has_more;
    find("#newer").disabled = !cursors.length;
  } catch (error) {
    write(find("#jobs-note"), error.message);
  }
}

/** A row that stays is never moved, since that would take the keyboard's focus from it. */
function draw(jobs) {
  const ids = new Set(jobs.map(({ id }) => id));
  for (const row of [...list.children]) if (!ids.has(row.id)) row.remove();
  jobs.forEach((job, index) => {
    const there = list.children[index] ?? null;
    const row = there?.id === job.id ? there : list.insertBefore(newRow(job), there);
    const place = job.queue_position ? ` #${job.queue_position}` : "";
    badge(find(".badge", row), job.status, job.status + place);
    const tokens = counted(job.usage.completion_tokens, "token");
    write(find(".faint", row), `${tokens} · ${time(job.created_at)}`);
  });
}

function newRow(job) {
  const gist = messagesOf(job).at(-1).text.slice(0, GIST_CHARACTERS) || job.id;
  const cells = [["badge"], ["gist", gist], ["faint"]].map(([className, text = ""]) =>
    make("span", { className }, text),
  );
  return make("li", { id: job.id }, make("a", { href: `#/jobs/${job.id}` }, ...cells));
}

function turnPage(change) {
  change();
  refresh();
}

filter.addEventListener("change", () => turnPage(() => cursors.splice(0)));
find("#newer").addEventListener("click", () => turnPage(() => cursors.pop()));
find("#older").addEventListener("click", () => {
  if (cursors.at(-1) !== list.lastChild.id) turnPage(() => cursors.push(list.lastChild.id));
});
