"""A deployment whose one worker has the engine under test."""

import contextlib
import itertools
import json
import signal
from string import ascii_lowercase

from tokenizers import Tokenizer

from benchmarks.rig import wait_for
from tests.engines.servers import CONTEXT, KEY
from tests.tiny_models import byte_level_tokenizer, save_tiny_model
from tests.web.dialects.openai import templates
from tokenspool.tasks.jobs.leases import Leases, Room
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.models.token_bytes import TokenBytes
from tokenspool.tasks.start import connect
from tokenspool.workers.engine.results import Output
from tokenspool.workers.serving.attempt import Attempt

GREEDY = {"temperature": 0}


def _wide_tokenizer():
    """Inside a JSON string it allows more tokens than one request to vLLM can list."""
    described = json.loads(byte_level_tokenizer().to_str())
    pieces = described["model"]["vocab"]
    for letters in itertools.product("QZ", ascii_lowercase, ascii_lowercase):
        pieces["".join(letters)] = len(pieces)
    return Tokenizer.from_str(json.dumps(described))


TOKENIZER = _wide_tokenizer()
BYTES = TokenBytes(TOKENIZER)
ID_OF = {BYTES(token): token for token in range(TOKENIZER.get_vocab_size())}


def save_model(folder, **more):
    # vLLM's CPU attention needs heads of 32.
    options = {"tokenizer": TOKENIZER, "head_dim": 32} | more
    return save_tiny_model(folder, context=CONTEXT, chat_template=templates.HERMES, **options)


def favouring(text, bias=100):
    """Return the field that has a job write only the single bytes of this text."""
    return {"logit_bias": {str(ID_OF[bytes([byte])]): bias for byte in text.encode()}}


def tokens_of(events):
    return [event["token_id"] for event in events if "token_id" in event]


def without_usage(events):
    """The count of cached tokens depends on what ran before."""
    return [{k: v for k, v in event.items() if k != "usage"} for event in events]


def outcomes(job):
    return [attempt["outcome"] for attempt in job["attempt_history"]]


class Stage:
    def __init__(self, deployment, engine, folder, server=None, gate=None):
        self.deployment, self.engine, self.folder = deployment, engine, folder
        self.server, self.gate = server, gate
        deployment.redis()
        api = deployment.api()
        self.redis = connect(deployment.redis_url)
        self.worker = self.start_worker()
        self.http = deployment.client(api)
        self.until_ready()

    def start_worker(self, *options):
        common = ("--name", "m", *options)
        if not self.server:
            return self.deployment.real_worker(self.folder, *common)
        return self.deployment.worker(*self.attaching(), *common)

    def attaching(self, model=None):
        where = ("--engine-url", self.gate.url, "--engine-key", KEY)
        return ("--engine", self.engine, *where, "--model", str(model or self.server.model))

    @contextlib.contextmanager
    def replaced_worker(self, *options):
        """Have a worker with other options for a while."""
        usual = self.worker
        usual.terminate()
        self.worker = self.start_worker(*options)
        try:
            self.until_ready()
            yield
        finally:
            self.worker.terminate()
            self.worker = usual
            usual.start()

    def until_ready(self):
        wait_for(lambda: self.worker.id in [each["id"] for each in self.http.workers()], 180)

    def is_ready(self):
        return self.http.get("/ready").status_code == 200

    def events(self, prompt, **fields):
        events = self.http.events(self.http.submit(prompt, **fields))
        assert events[-1]["status"] == "completed", events[-1]
        return without_usage(events)

    def resumed(self, logs, submit):
        """Submit a job for each log, and write that log as a worker that then stopped would have.

        Returns the jobs' ids. So a takeover happens at exactly the chosen token.
        """
        listing = Registry(self.redis).catalog().find("m")
        leases = Leases(self.redis, listing.queue, listing.offers[0], "predecessor")
        self.worker.signal_all(signal.SIGSTOP)
        try:
            for _ in logs:
                submit()
            claims = []
            while left := len(logs) - len(claims):
                claims += leases.claim(f"{left}-", Room(left), left).claims
            attempts = [Attempt(claim, BYTES) for claim in claims]
            for attempt, events in zip(attempts, logs, strict=True):
                for event in events:
                    attempt.record(Output(attempt, event["token_id"], event["text"], "", 0, None))
                leases.append([attempt.unwritten()])
            leases.release([attempt.claim.lease for attempt in attempts], "released")
        finally:
            self.worker.signal_all(signal.SIGCONT)
        return [attempt.claim.job_id for attempt in attempts]

    def from_every_offset(self, prompt, every=1, **fields):
        """Return a job's events, and those of the same job taken over after each of its tokens."""
        whole = self.events(prompt, **fields)
        logs = [whole[:count] for count in range(1, len(whole) - 1, every)]
        assert len(logs) > 2
        jobs = self.resumed(logs, lambda: self.http.submit(prompt, **fields))
        return whole, [without_usage(self.http.events(job_id)) for job_id in jobs]
