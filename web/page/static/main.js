// The page's start, and which view the address names.

import { showKeys } from "./admin/keys.js";
import { showModels } from "./admin/models.js";
import { showUsage } from "./admin/usage.js";
import { showBatches } from "./batches/table.js";
import { showChat } from "./chat/chat.js";
import { find } from "./drawing/elements.js";
import { showJob } from "./jobs/job.js";
import { showJobs } from "./jobs/jobs.js";
import { watchOverview } from "./overview/overview.js";

// Each is shown with a signal that aborts when it is left, the rest of the path, and the query.
const VIEWS = {
  chat: { show: showChat, link: "chat", title: () => "Chat" },
  batches: { show: showBatches, link: "batches", title: () => "Batches" },
  jobs: { show: showJobs, link: "jobs", title: () => "Jobs" },
  job: { show: showJob, link: "jobs", title: ([id]) => `Job …${id.slice(-6)}` },
  usage: { show: showUsage, link: "usage", title: () => "Usage" },
  catalog: { show: showModels, link: "models", title: () => "Models" },
  keys: { show: showKeys, link: "keys", title: () => "Keys" },
};

let leaving = null;

function route() {
  const [path, query] = location.hash.split("?");
  const [, section, ...rest] = path.split("/");
  const linked = Object.keys(VIEWS).find((each) => VIEWS[each].link === section) ?? "chat";
  const name = linked === "jobs" && rest[0] ? "job" : linked;
  const { show, link, title } = VIEWS[name];
  // A browser has six connections for a server, so a view that is left gives its own back.
  leaving?.abort();
  leaving = new AbortController();
  const isNew = find(`#${name}`).hidden;
  for (const each in VIEWS) find(`#${each}`).hidden = each !== name;
  for (const each of find("nav").children) each.ariaCurrent = each.id === `to-${link}` ? "page" : null;
  document.title = `${title(rest)} · tokenspool`;
  if (isNew) find(`#${name} h2`)?.focus({ preventScroll: true });
  show(leaving.signal, rest, new URLSearchParams(query));
}

addEventListener("hashchange", route);
route();
watchOverview();
