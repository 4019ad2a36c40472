"""Leave something of every kind in a store, and note what its version says of each."""

import json
from concurrent.futures import ThreadPoolExecutor

from benchmarks.rig import wait_for
from tests import batching
from tests.upgrade.installations import ADMIN_KEY, SLOTS, client_with

# A batch keeps 16 lines waiting, so that many run before a job that is submitted behind them.
FED_AT_ONCE = 16
LINES = {"paused": 20, "half-done": 36, "command": 20}
LINE_TOKENS = 3
QUEUED = ("low", "normal", "high", "normal", "low", "high", "high", "low", "normal")
KEYS = {"alice": ("--max-jobs", 500), "bulk": ("--highest-priority", "normal"), "gone": ()}


class History:
    """Its attributes are the old version's answers. Its clients follow the installation."""

    def __init__(self, deployment, installation, old, receiver):
        self.deployment, self.installation, self.receiver = deployment, installation, receiver
        self.rows, self.out = deployment.folder / "rows.txt", deployment.folder / "out.jsonl"
        self.finished, self.events, self.submits = {}, {}, []
        installation.start(old)
        with ThreadPoolExecutor() as pool:
            made = pool.map(lambda name: self.keys(old, "create", name, *KEYS[name]), KEYS)
            self.secrets = {key["name"]: key["key"] for key in made} | {"admin": ADMIN_KEY}
            self.connect()
            self.revoked_job = self.http["gone"].run(**self.body("revoked"))
            revoking = pool.submit(self.keys, old, "revoke", "gone")
            self._finish_jobs()
            self._make_responses()
            self._finish_a_batch()
            revoking.result()
            listing = pool.submit(self.keys, old, "list")
            self._stop_batches_halfway(old)
            self.listed_keys = listing.result()["data"]
        self._leave_jobs_open()
        self._leave_a_delivery_pending()

    def connect(self):
        self.http = {
            name: client_with(self.deployment, self.installation.api, secret)
            for name, secret in self.secrets.items()
        }
        self.alice, self.bulk, self.admin = map(self.http.get, ("alice", "bulk", "admin"))

    def keys(self, version, *arguments):
        where = self.installation.store_options
        return json.loads(version.command("keys", *arguments, *where, "--json"))

    def body(self, prompt, **fields):
        usual = {"model": self.installation.model, "max_tokens": 8, "seed": 5, "ignore_eos": True}
        return {"prompt": prompt, **usual, **fields}

    def endless(self, name, **fields):
        """The body of a job that runs until it is cancelled."""
        tokens = self.installation.endless_tokens
        return self.body(f"[pace:0.02] {name}", max_tokens=tokens, **fields)

    def batch_command(self, version, *more):
        where = ("--url", self.bulk.url, "--api-key", self.secrets["bulk"])
        job = ("--raw", "--ignore-eos", "--max-tokens", LINE_TOKENS, "--seed", 5)
        job += ("--model", self.installation.model)
        said = version.command("batch", self.rows, "--out", self.out, *where, *job, "--json", *more)
        return json.loads(said), [json.loads(line) for line in self.out.read_text().splitlines()]

    def line(self, name, number):
        return self.body(f"{name} {number}", max_tokens=LINE_TOKENS)

    def submit(self, body):
        """Submit as alice, with an idempotency key."""
        headers = {"Idempotency-Key": f"key-{len(self.submits)}"}
        job_id = (
            self.alice.post("/v1/jobs", json=body, headers=headers).raise_for_status().json()["id"]
        )
        self.submits.append((headers, body, job_id))
        return job_id

    def _note_finished(self, name, job_id):
        self.finished[name] = self.alice.result(job_id)
        self.events[job_id] = self.alice.events(job_id)

    def _finish_jobs(self):
        chat = [{"role": "user", "content": "Grüß dich 🙂"}]
        bodies = {
            "completed": self.body("once", metadata={"order": 7, "list": [], "ü": {}}),
            "logprobs": self.body("twice", logprobs=3, priority="high", seed=2**64 - 1),
            "chat": self.body(None, messages=chat, priority="low", stop=["never"], top_k=5),
            "timeout": self.endless("late", timeout=0.2),
        }
        if self.installation.second_model:
            bodies["failed"] = self.body("[fail:3]")
            bodies["bytes"] = self.body('[say:"naïve 🙂 end"]', max_tokens=50, stop=" end")
        for name, job_id in [(name, self.submit(body)) for name, body in bodies.items()]:
            self._note_finished(name, job_id)
        self.alice.until_tokens(job_id := self.submit(self.endless("unwanted")), 3)
        self.alice.cancel(job_id)
        self._note_finished("cancelled", job_id)

        job_id = self.submit(self.body("told", webhook_url=f"{self.receiver.url}/delivered"))
        wait_for(lambda: self.alice.job(job_id)["webhook"]["status"] == "delivered")
        self._note_finished("told", job_id)

    def respond(self, text, headers=None, **fields):
        body = {"model": self.installation.model, "input": text, "max_output_tokens": 16}
        body |= {"temperature": 0, **fields}
        return (
            self.alice.post("/v1/responses", json=body, headers=headers).raise_for_status().json()
        )

    def replay(self, response_id):
        """A stored response's stream."""
        stream = self.alice.get(f"/v1/responses/{response_id}?stream=true").raise_for_status()
        return [json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")]

    def _make_responses(self):
        first = self.respond("one", {"Idempotency-Key": "response"})
        second = self.respond("two", previous_response_id=first["id"])
        self.responses = [first, second, self.respond("three", previous_response_id=second["id"])]
        self.replayed = self.replay(second["id"])

    def _create_batch(self, name, count, **fields):
        lines = batching.lines_of(self.line(name, number) for number in range(count))
        return batching.create(self.bulk, lines, **fields)

    def _finish_a_batch(self):
        lines = batching.lines_of([self.line("finished", 0), self.body("refused", max_tokens=-1)])
        self.finished_batch = batching.ended(self.bulk, batching.create(self.bulk, lines))
        batching.upload(self.bulk, "not used yet: ü\n").raise_for_status()
        self.files = [
            (file, self.bulk.get(f"/v1/files/{file['id']}/content").raise_for_status().content)
            for file in self.bulk.get("/v1/files").json()["data"]
        ]

    def _stop_batches_halfway(self, old):
        """Endless jobs hold every slot, but for the moment in which the first lines run."""
        gates = [self.submit(self.endless("gate")) for _ in range(SLOTS)]
        self.rows.write_text("".join(f"command {n}\n" for n in range(LINES["command"])))
        hook = f"{self.receiver.url}/batch"
        self.batches = {
            "paused": self._create_batch("paused", LINES["paused"]),
            "half-done": self._create_batch("half-done", LINES["half-done"], webhook_url=hook),
            "command": self.batch_command(old, "--detach")[0]["batches"][0],
        }
        wait_for(lambda: len(batching.open_jobs(self.bulk)) == FED_AT_ONCE * len(self.batches))
        # Of the batches' own key, or they would share the slots with them.
        lows = [self.endless(f"low {n}", priority="low") for n in range(SLOTS)]
        self.begun = [self.bulk.submit(**body) for body in lows]
        for job_id in gates:
            self.alice.cancel(job_id)
        for job_id in self.begun:
            self.bulk.until_tokens(job_id, 3)
        for batch_id in self.batches.values():
            batching.until_completed(self.bulk, batch_id, FED_AT_ONCE)
        batching.steer(self.bulk, self.batches["paused"], "pause")
        self.rows_so_far = self.batch_command(old, "--detach")[1]
        self.batches_so_far = {
            name: (
                batch := batching.batch_of(self.bulk, batch_id),
                batching.results(self.bulk, batch),
            )
            for name, batch_id in self.batches.items()
        }

    def _leave_jobs_open(self):
        """The low jobs are preempted, so a low one can only run on a second model."""
        running = [self.endless("high", priority="high", logprobs=n) for n in (2, None)]
        if model := self.installation.second_model:
            running.append(self.endless("low", priority="low", model=model))
        for body in running:
            self.begun.append(self.submit(body))
            self.alice.until_tokens(self.begun[-1], 3)
        self.queued = [
            self.submit(self.body(f"[pace:0.002] queued {n}", priority=priority))
            for n, priority in enumerate(QUEUED)
        ]
        self.queued.append(
            self.submit(self.body("hook", webhook_url=f"{self.receiver.url}/queued"))
        )
        previous = self.responses[1]["id"]
        self.queued_response = self.respond("three", previous_response_id=previous, background=True)
        self.open = {job_id: self.admin.job(job_id) for job_id in self.begun + self.queued}
        for job_id in self.begun:
            with self.admin.follow(job_id) as events:
                logged = (event for event in events if "id" in event)
                self.events[job_id] = [
                    next(logged) for _ in range(self.open[job_id]["last_event_id"])
                ]

    def _leave_a_delivery_pending(self):
        self.receiver.then = 503
        self.untold = self.submit(self.body("untold", webhook_url=f"{self.receiver.url}/pending"))
        self.alice.cancel(self.untold)
        wait_for(lambda: self.alice.job(self.untold)["webhook"]["last_error"])
