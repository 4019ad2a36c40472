// A browser client for tokenspool's jobs. It has no dependencies.
//
//   import { Client } from "https://llm.example.com/client.js";
//   const client = new Client({ key });
//   const job = await client.submit({ messages: [{ role: "user", content: "Hello" }] });
//   for await (const event of client.stream(job)) output.append(event.text ?? "");

// The server speaks at least every 10 s, so a longer silence is a dead line.
const STALL_MS = 25_000;
const DOWNLOAD_MS = 3_600_000;
const FIRST_PAUSE_MS = 200;
const LONGEST_PAUSE_MS = 3000;

/** A failed call. `status` is 0 when no answer came, and `mayPass` says that a retry may work. */
export class TokenspoolError extends Error {
  constructor({ message, code = null, param = null }, status = 0, headers = new Headers()) {
    super(message);
    Object.assign(this, { name: "TokenspoolError", code, param, status });
    this.retryAfterMs = 1000 * Number(headers.get("Retry-After")) || 0;
    const isOutage = [0, 408, 429].includes(status) || status > 501;
    this.mayPass = isOutage && headers.get("x-should-retry") !== "false";
  }
}

export function newIdempotencyKey() {
  // crypto.randomUUID is missing on plain http.
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

export class Client {
  /** `url` is where this module came from, unless it is given. */
  constructor({ url = new URL(".", import.meta.url), key = null, stallMs = STALL_MS } = {}) {
    Object.assign(this, { url: String(url).replace(/\/+$/, ""), key, stallMs });
  }

  /** Make a job from a /v1/jobs body. However often it is sent, there is one job. */
  submit(body, { idempotencyKey = newIdempotencyKey(), ...options } = {}) {
    const headers = { "Content-Type": "application/json", "Idempotency-Key": idempotencyKey };
    const sent = JSON.stringify({ ...body, stream: undefined });
    return this.request("/v1/jobs", { ...options, method: "POST", headers, body: sent });
  }

  get(job, options) {
    return this.request(pathOf(job), options);
  }

  cancel(job, options) {
    return this.request(job.cancel_url ?? `${pathOf(job)}/cancel`, { ...options, method: "POST" });
  }

  /** Any route's JSON. Unless `retry` is false, it outlasts outages, until `signal` aborts. */
  async request(path, { retry = true, onRetry, signal, stallMs = this.stallMs, ...init } = {}) {
    for (let failures = 0; ; failures++) {
      const line = new Line(stallMs, signal);
      let failure;
      try {
        const response = await this.#open(line, path, init);
        return response.status === 204 ? null : parse(await line.within(response.text()), response);
      } catch (error) {
        failure = passing(error, signal);
      } finally {
        line.close();
      }
      if (!retry) throw failure;
      onRetry?.(failure);
      await pause(failures, failure, signal);
    }
  }

  /** Any route's body as a File, under the name that the server gives it. It is tried once. */
  async download(path, { signal } = {}) {
    const line = new Line(DOWNLOAD_MS, signal);
    try {
      const response = await this.#open(line, path);
      const name = /filename="(.*)"/.exec(response.headers.get("Content-Disposition"))?.[1];
      return new File([await line.within(response.blob())], name ?? "download");
    } catch (error) {
      throw passing(error, signal);
    } finally {
      line.close();
    }
  }

  /**
   * The job's events after number `after`, each once and in order, up to its end event.
   * `job` is an id, or an object with a `stream_url`, which needs no key.
   * With `deltas`, each event also has its part of a chat's message.
   * Between connections it yields {event: "reconnecting", reason}.
   */
  async *stream(job, { after = 0, deltas = false, signal } = {}) {
    const path = job.stream_url ?? `${pathOf(job)}/stream`;
    for (let failures = 0; ; failures++) {
      const line = new Line(this.stallMs, signal);
      let failure = new TokenspoolError({ message: "The stream was cut short." });
      try {
        const query = `${path.includes("?") ? "&" : "?"}format=ndjson&after=${after}`;
        const response = await this.#open(line, path + query + (deltas ? "&deltas=true" : ""));
        if (response.status === 204) return;
        if (!response.headers.get("Content-Type")?.includes("ndjson")) throw notJson(response);
        for await (const text of line.texts(response)) {
          const event = parse(text, response);
          signal?.throwIfAborted();
          if (event.event === "error") throw new TokenspoolError(event.error, response.status);
          failures = 0;
          after = event.id ?? after;
          yield event;
          if (event.event === "end") return;
        }
      } catch (error) {
        failure = passing(error, signal);
      } finally {
        line.close();
      }
      yield { event: "reconnecting", reason: failure.message };
      await pause(failures, failure, signal);
    }
  }

  async #open(line, path, init = {}) {
    if (this.key && !/^[!-~]+$/.test(this.key)) {
      const message = "An API key has only ASCII characters, and no space.";
      throw new TokenspoolError({ message, code: "invalid_api_key" }, 401);
    }
    const headers = { ...init.headers, ...(this.key && { Authorization: `Bearer ${this.key}` }) };
    const how = { ...init, headers, cache: "no-store", signal: line.signal };
    const response = await line.within(fetch(requestFor(this.url + path, how)));
    if (response.ok) return response;
    // A proxy's error is not JSON.
    const body = await line.within(response.json()).catch(() => null);
    const bare = { message: `The server answered ${response.status}.` };
    const error = body?.error?.message ? body.error : bare;
    throw new TokenspoolError(error, response.status, response.headers);
  }
}

/** One connection, which is dropped when it stays silent for too long. */
class Line {
  #controller = new AbortController();
  signal = this.#controller.signal;

  constructor(stallMs, outer) {
    outer?.throwIfAborted();
    this.stallMs = stallMs;
    outer?.addEventListener("abort", () => this.close(), { signal: this.signal });
  }

  async within(promise) {
    const stalled = new TokenspoolError({ message: "The server went silent." });
    const timer = setTimeout(() => this.#controller.abort(stalled), this.stallMs);
    try {
      return await promise;
    } catch (error) {
      throw this.signal.aborted ? this.signal.reason : error;
    } finally {
      clearTimeout(timer);
    }
  }

  async *texts(response) {
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      const { done, value } = await this.within(reader.read());
      if (done) return;
      const lines = (unfinished + value).split("\n");
      unfinished = lines.pop();
      yield* lines.filter(Boolean);
    }
  }

  close() {
    this.#controller.abort();
  }
}

function pathOf(job) {
  return `/v1/jobs/${encodeURIComponent(job.id ?? job)}`;
}

/** `fetch` would throw the same TypeError for a request that cannot be made as for a lost one. */
function requestFor(url, init) {
  try {
    return new Request(url, init);
  } catch ({ message }) {
    throw new TokenspoolError({ message, code: "invalid_request" }, 400);
  }
}

function parse(text, response) {
  try {
    return JSON.parse(text);
  } catch {
    throw notJson(response);
  }
}

function notJson({ url, status }) {
  const message = `The answer from ${url.split("?")[0]} is not JSON. Is that tokenspool's address?`;
  return new TokenspoolError({ message, code: "not_json" }, status);
}

/** The failure, if it may pass. Any other is thrown. */
function passing(error, signal) {
  signal?.throwIfAborted();
  if (!(error instanceof TokenspoolError)) {
    return new TokenspoolError({ message: `The server cannot be reached (${error.message}).` });
  }
  if (error.mayPass) return error;
  throw error;
}

/** Of random length, so that the readers of a restarted server do not all come back at once. */
function pause(failures, { retryAfterMs }, signal) {
  const backoff = Math.min(LONGEST_PAUSE_MS, FIRST_PAUSE_MS * 2 ** failures);
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, retryAfterMs + backoff * (0.5 + Math.random() / 2));
    if (signal?.aborted) wake();
    else signal?.addEventListener("abort", wake);
  });
}
