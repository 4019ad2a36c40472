// The API's errors, for a person at the page rather than for a program.

const BY_CODE = {
  budget_exceeded:
    "Your key has too few tokens left today for this. Ask for less, wait for the next day, or have an admin raise its limit.",
  budget_reserved: "Your key's unfinished jobs, such as a batch's, hold the rest of its tokens for today.",
  file_not_found: "The file is no longer on the server. It may have expired.",
  internal_error: "Something went wrong on the server. Its log has the cause.",
  invalid_api_key: "This key is not known here. It may have expired or been revoked.",
  job_not_found: "There is no such job. It may have expired or been deleted.",
  missing_api_key: "This server needs a key. Ask whoever runs it, and enter yours under API key.",
  model_not_found: "That model is not served any more. Choose another.",
  no_model: "No model is ready yet. One may be loading.",
  not_json: "Something other than the server answered, such as a sign-in page. Reload this page.",
  queue_full: "Too many jobs are waiting on this server.",
  redis_full: "The server's storage is full for now.",
  redis_unavailable: "The server's storage is not answering.",
  too_many_jobs: "Your key has as many unfinished jobs as it may.",
  too_many_readers: "The server has as many open streams as it can take.",
};
// A proxy's refusals have no code, and nor has a lost connection, whose status is 0.
const BY_STATUS = {
  0: "The server cannot be reached.",
  413: "It is too large for the proxy in front of this server. Its operator can raise that limit.",
  502: "The server cannot be reached.",
  504: "The server took too long for the proxy in front of it.",
};
const CANNOT_CHAT = "This model cannot chat. Under Options, let it continue the text as it is.";
const FIELDS = { max_tokens: "Max tokens", temperature: "Temperature", messages: "The chat" };

export function explain({ code, message, param, status }) {
  if (!code && status in BY_STATUS) return BY_STATUS[status];
  if (message.includes("has no chat template")) return CANNOT_CHAT;
  if (message.includes("only ASCII")) return message;
  return BY_CODE[code] ?? (param in FIELDS ? message.replace(param, FIELDS[param]) : message);
}
