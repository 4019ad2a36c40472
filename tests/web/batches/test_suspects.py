import json
import sys

import pytest

from benchmarks.rig import wait_for
from tests.batching import ENDS, lines_of
from tests.deployment import SHORT_LEASE, Deployment
from tokenspool.tasks.batches.files import Files, Upload
from tokenspool.tasks.batches.store import Batches, NewBatch
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.start import connect
from tokenspool.web.batches.processor import HEAVY_TOKENS

pytestmark = pytest.mark.slow
PLAIN = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def fragile(redis_program):
    with Deployment() as deployment:
        deployment.redis()
        deployment.scripted_worker()
        deployment.program = (sys.executable, "-m", "tests.fragile_api")
        deployment.first_api = deployment.api(*SHORT_LEASE)
        deployment.client(deployment.first_api).until_ready()
        yield deployment


def outcome(deployment, bodies):
    """The batch at its end, and its lines' error codes. It asks Redis, since the API is dying."""
    redis = connect(deployment.redis_url)
    upload, batches, files = Upload(redis, ""), Batches(redis), Files(redis)
    upload.write(lines_of(bodies).encode())
    upload.finish("in.jsonl", "batch", 600)
    batch_id = batches.create(NewBatch(upload.id, "/v1/jobs", "1h", 3600, 600, {}, {}), Admission())
    batch = wait_for(lambda: (found := batches.get(batch_id)).status in ENDS and found, 180)
    errors = map(json.loads, b"".join(files.read(files.get(batch.error_file))).splitlines())
    return batch, {each["custom_id"]: each["error"]["code"] for each in errors}


@pytest.mark.parametrize("how", ["prepare", "answer"])
def test_a_line_that_kills_its_process_fails_alone(fragile, how):
    batch, errors = outcome(fragile, [PLAIN, PLAIN | {"metadata": {"dies": how}}, PLAIN])
    assert (batch.status, batch.completed, errors) == ("completed", 2, {"r1": "too_many_attempts"})
    assert fragile.first_api.output.count(f"Dying in {how}") <= 3


def test_a_cancel_ends_a_line_that_killed_its_process_without_another_try(fragile):
    heavy = {"prompt": "a", "max_tokens": HEAVY_TOKENS, "metadata": {"dies": "cancelled"}}
    batch, errors = outcome(fragile, [heavy])
    assert (batch.status, errors) == ("cancelled", {"r0": "batch_cancelled"})
    assert fragile.first_api.output.count("Dying in cancelled") == 1
