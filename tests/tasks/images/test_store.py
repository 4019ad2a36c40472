import hashlib
import random
from dataclasses import replace

import pytest

from tests.store_bench import reap
from tokenspool.tasks.errors import ImageGoneError, StorageFullError
from tokenspool.tasks.images.store import PIECE_BYTES, ImageFile
from tokenspool.tasks.jobs.job import Link
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.submits import MAX_INLINE_BYTES, Admission
from tokenspool.tasks.redis.client import key

ANN, BOB = Admission("ann"), Admission("bob")


def file_of(data):
    return ImageFile(hashlib.sha256(data).hexdigest(), 4, 2, len(data), lambda: data)


SMALL = file_of(b"\xff" * 50_000)
NAMED = replace(SMALL, read=None)


def image_keys(bench):
    return {name for name in bench.key_names() if SMALL.digest in name or ":holds:" in name}


@pytest.mark.parametrize("padding", [0, MAX_INLINE_BYTES])
def test_an_image_of_several_pieces_is_read_back_whole_and_only_by_its_key(bench, padding):
    image = file_of(data := random.Random(1).randbytes(2 * PIECE_BYTES + 5))
    bench.submit(ANN, images=[image], request={"prompt": "a" * padding})
    assert bench.store.images.read("ann", image.digest) == data
    assert bench.store.images.find("ann", image.digest) == image
    assert bench.store.images.find("bob", image.digest) is None
    with pytest.raises(ImageGoneError):
        bench.submit(BOB, images=[replace(image, read=None)])


def test_an_image_goes_with_the_last_job_that_holds_it_deleted_or_expired(bench):
    first, second = (
        bench.submit(ANN, images=[SMALL]),
        bench.submit(ANN, images=[NAMED], retention=5),
    )
    bench.store.delete(first)
    bench.store.cancel(second)
    assert bench.store.images.find("ann", SMALL.digest)
    bench.redis.advance(6)
    reap(bench.redis)
    assert not image_keys(bench)


def test_an_image_stays_while_a_later_link_needs_the_link_that_has_it(bench):
    first = bench.submit(images=[SMALL], link=Link("", []))
    second = bench.submit(link=Link(first, []))
    bench.store.delete(first)
    assert bench.store.images.find("", SMALL.digest)
    bench.store.delete(second)
    assert not image_keys(bench)


def test_an_image_is_charged_once_and_a_refused_one_leaves_nothing(bench):
    def used():
        return int(bench.redis.call("HGET", key("usage", "ann"), "stored_bytes") or 0)

    bench.redis.call("HSET", key("usage", "ann"), "max_storage", 40_000)
    with pytest.raises(StorageFullError):
        bench.submit(ANN, images=[SMALL])
    assert not image_keys(bench)
    bench.redis.call("HSET", key("usage", "ann"), "max_storage", 80_000)
    ids = [bench.submit(ANN, images=[SMALL]) for _ in range(3)]
    assert 50_000 < used() < 80_000
    for job_id in ids:
        bench.store.delete(job_id)
    assert used() == 0


def test_a_retry_and_a_submit_that_lost_the_race_to_store_it_leave_nothing(bench):
    def read():
        ids.append(bench.submit(images=[SMALL]))
        return SMALL.read()

    ids, retried = [], Admission(idempotency="once", fingerprint="same")
    for _ in range(2):
        ids.append(bench.submit(retried, images=[replace(SMALL, read=read)]))
    assert len(ids) == 3
    for job_id in ids:
        bench.store.delete(job_id)
    assert not image_keys(bench)


def test_a_worker_that_takes_no_images_never_claims_a_job_with_one(bench):
    job_id = bench.submit(spec=JobSpec([1], 1, images=[SMALL.digest]), images=[SMALL])
    assert bench.claim() is None
    bench.offer = replace(bench.offer, abilities=("images",))
    bench.registry.publish(bench.model, bench.offer)
    assert bench.claim("w2").job_id == job_id
