"""Two kinds of installation that one version stops and another starts on the same data."""

from benchmarks.rig import wait_for
from tests.receiver import SECRET
from tests.scripted_worker import word_at
from tests.upgrade.releases import until_serving

ADMIN_KEY = "the-admin-key-of-the-upgrade-tests"
API_OPTIONS = ("--api-key", ADMIN_KEY, "--webhook-secret", SECRET, "--webhook-allow", "127.0.0.1")
SLOTS = 2


class Scripted:
    """Redis, an API, and a scripted worker for each of two models."""

    model, second_model = "first", "second"
    endless_tokens = 8000

    def __init__(self, deployment):
        self._deployment, self._redis = deployment, deployment.redis()
        self.store_options = ("--redis-url", self._redis.url)

    def start(self, version, workers=True, options=()):
        if self._redis.popen.poll() is not None:
            self._redis.start()
        self._version, self._workers = version, []
        self.api = self._deployment.api_of(version, *API_OPTIONS, *options)
        if workers:
            self.start_workers()
        until_serving(self.api)

    def until_archived(self, job_ids):
        names = [f"tokenspool:job:{each}" for each in job_ids]
        wait_for(lambda: not self._redis.client.exists(*names), what="the moves")

    def convert_with_kills(self, version):
        self._redis.start()
        done = version.python("-m", "tests.upgrade.killed_conversion", self._redis.url)
        return int(done.stdout)

    def start_workers(self):
        self._workers = [
            self._deployment.worker_of(self._version, "--name", name, "--concurrency", str(SLOTS))
            for name in (self.model, self.second_model)
        ]
        until_serving(*self._workers)

    def kill(self):
        for process in (self._redis, *self._workers, self.api):
            process.kill()

    def terminate(self):
        for process in (*self._workers, self.api, self._redis):
            assert process.terminate() == 0

    def undisturbed_ids(self, http, request, count):
        return [word_at(request["prompt"], index) for index in range(count)]


class WholeUp:
    """`tokenspool up` with a real model. Its worker cannot be held back."""

    model, second_model = "tiny", None
    endless_tokens = 32000

    def __init__(self, deployment, model_folder):
        self._deployment, self.data_dir = deployment, deployment.folder / "data"
        self.store_options = ("--data-dir", self.data_dir)
        self._options = ("--model", model_folder, "--name", self.model, *API_OPTIONS)
        self._options += ("--devices", f"cpu:{SLOTS}", "--threads", 1, "--kv-tokens", 131072)

    def start(self, version, workers=True, context=32768):
        options = (*self._options, "--context", context)
        self.api = self._deployment.up_of(version, self.data_dir, *options)
        until_serving(self.api)

    def start_workers(self):
        pass

    def kill(self):
        self.api.kill()

    def terminate(self):
        assert self.api.terminate() == 0

    def undisturbed_ids(self, http, request, count):
        job = http.run(**request | {"max_tokens": count, "webhook_url": None})
        return token_ids(http.events(job["id"]))


def token_ids(events):
    return [event["token_id"] for event in events if event["event"] == "token"]


def client_with(deployment, api, key):
    return deployment.client(api, headers={"Authorization": f"Bearer {key}"})
