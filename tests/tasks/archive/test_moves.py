"""What has moved reads as it did, whatever happens meanwhile, and goes when it would have."""

import contextlib
import hashlib
import itertools
import json
import random
import shutil
from types import SimpleNamespace

import pytest
from sqlalchemy import event

from tokenspool.tasks.archive import erasure, moves
from tokenspool.tasks.archive.binding import bind
from tokenspool.tasks.archive.database import SPARE_DISK_BYTES
from tokenspool.tasks.archive.erasure import erase
from tokenspool.tasks.archive.store import Archive
from tokenspool.tasks.batches.files import CHUNK_BYTES, Upload
from tokenspool.tasks.errors import (
    DatabaseAwayError,
    KeyReusedError,
    StorageFullError,
    WrongDatabaseError,
)
from tokenspool.tasks.images.store import PIECE_BYTES, ImageFile
from tokenspool.tasks.jobs.job import Link
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.keys.store import ApiKey, Keys
from tokenspool.tasks.webhooks.deliveries import Deliveries
from tokenspool.tasks.webhooks.webhook import Webhook

OF_JOBS = (
    "job",
    "log",
    "text",
    "link",
    "image",
    "holds",
    "idempotency",
    "index",
    "expiry",
    "sizes",
)
ANN = Admission("ann")


def image_of(data):
    return ImageFile(hashlib.sha256(data).hexdigest(), 4, 2, len(data), lambda: data)


def turn(bench, follows, text, admission=ANN, **fields):
    return bench.ended(admission, link=Link(follows, [{"text": text}]), **fields)


def texts(bench, job_id):
    return "".join(json.loads(items)[0]["text"] for _, items in bench.store.links(job_id))[::-1]


def upload(bench, data, seconds=100):
    (file := Upload(bench.redis, "ann")).write(data)
    file.finish("name", "batch", seconds)
    return bench.files.get(file.id)


def with_quota(bench, most=10**9):
    Keys(bench.redis).update(ApiKey("ann", "ann", "ann", 0), max_storage=most)
    return lambda: bench.redis.run("keys/used", "ann")


def test_a_moved_job_reads_the_same_from_every_offset_and_leaves_nothing_in_redis(
    bench, monkeypatch
):
    monkeypatch.setattr(moves, "ENTRIES_PER_PIECE", 2)
    job_id = bench.submit(ANN, request={"prompt": "é\0" * 200_000}, metadata={"a": "\0"})
    claim, length = bench.claim(), 0
    for size in (1, 3, 1, 1, 4):
        length = bench.append(claim, length, range(length, length + size))
    bench.store.cancel(job_id)
    ids, store = [job_id, "job_" + "0" * 40, bench.ended()], bench.store

    def everything():
        pages = [store.read(job_id, first, 3) for first in range(1, 13)]
        return (
            *(store.get(job_id), list(store.get_all(ids)), store.progress(ids)),
            *(pages, list(store.events(job_id)), store.finished_at(job_id)),
        )

    before = everything()
    bench.move()
    assert (everything(), len(before[4]), bench.in_redis(*OF_JOBS)) == (before, 11, set())


def test_a_job_stays_for_archive_after_or_while_redis_has_more_to_do_with_it(bench):
    unstored, provisional = bench.ended(retention=60), bench.ended(stays=True)
    hooked, running = bench.ended(webhook=Webhook("http://a.example", "job")), bench.submit()
    plain = bench.ended()
    bench.redis.advance(9)
    moves.move_jobs(bench.redis, bench.database, after=10)
    assert bench.rows() == {}
    bench.move()
    assert (len(bench.in_redis("job")), bench.store.get(plain).status) == (4, "cancelled")
    bench.store.shorten_retention([provisional], 100)
    deliveries = Deliveries(bench.redis)
    deliveries.report(*deliveries.take(1, 5, 10), "delivered")
    bench.move()
    assert {name[-44:] for name in bench.in_redis("job")} == {unstored, running}
    assert bench.store.get(hooked).webhook["status"] == "delivered"


def test_what_ended_before_the_store_had_an_archive_moves_too(bench):
    bench.redis.run("archive/forget")
    job_id, file = bench.ended(), upload(bench, b"abc")
    bind(bench.redis, bench.database)
    bench.move()
    assert bench.rows() == {"jobs": 1, "files": 1, "pieces": 2}
    assert (bench.store.get(job_id).id, list(bench.files.read(file))) == (job_id, [b"abc"])


def test_a_process_without_the_database_does_not_say_that_a_job_is_missing(bench):
    job_id, store = bench.ended(), Store(bench.redis, archive=Archive(bench.redis, None))
    assert store.get(job_id)
    bench.move()
    with pytest.raises(WrongDatabaseError):
        store.get(job_id)


def test_an_idempotency_key_holds_for_as_long_as_its_archived_job(bench):
    keyed = Admission("ann", idempotency="key", fingerprint="same")
    job_id = bench.ended(keyed, retention=100)
    for _ in range(3):  # Later moves age the filter that knows the key.
        bench.move()
        bench.ended(Admission(idempotency=str(random.random())))
    assert (bench.submit(keyed), bench.store.knows_request("key", "")) == (job_id, True)
    with pytest.raises(KeyReusedError):
        bench.submit(Admission("ann", idempotency="key", fingerprint="other"))
    bench.redis.advance(100)
    second = bench.ended(keyed)
    assert second != job_id
    bench.move()
    assert bench.submit(keyed) == second
    bench.store.delete(second)
    assert bench.submit(keyed) not in (job_id, second)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_chains_and_images_are_whole_and_then_gone_however_moves_and_deletes_fall(bench, seed):
    draw, used, chains = random.Random(seed), with_quota(bench), {}
    images = {each: image_of(each.encode() * 99) for each in "abc"}
    for _ in range(30):
        if (step := draw.random()) < 0.5 or not chains:
            follows, text = draw.choice(["", *chains, *chains]), draw.choice("abc")
            job_id = turn(bench, follows, text, images=[images[text]], stays=draw.random() < 0.2)
            chains[job_id] = chains.get(follows, "") + text
        elif step < 0.75:
            bench.move()
        else:
            bench.store.delete(job_id := draw.choice(list(chains)))
            del chains[job_id]
        assert {each: texts(bench, each) for each in chains} == chains
        for each in set("".join(chains.values())):
            assert bench.store.images.read("ann", images[each].digest) == each.encode() * 99
    for job_id in chains:
        bench.store.delete(job_id)
    bench.move()
    assert (bench.rows(), bench.in_redis(*OF_JOBS, "tombstones"), used()) == ({}, set(), 0)


def test_an_archived_image_comes_back_to_redis_for_a_job_that_names_it(bench):
    image = image_of(data := random.Random(1).randbytes(PIECE_BYTES + 5))
    bench.ended(ANN, images=[image])
    bench.move()
    assert bench.store.images.find_anywhere("bob", image.digest) is None
    bench.submit(ANN, images=[bench.store.images.find_anywhere("ann", image.digest)])
    assert Store(bench.redis).images.read("ann", image.digest) == data


def test_a_file_is_read_from_any_offset_while_it_moves(bench):
    file = upload(bench, data := random.Random(1).randbytes(2 * CHUNK_BYTES + 7))
    reading = bench.files.read(file, 5)
    first = next(reading)
    bench.move()
    assert first + b"".join(reading) == data[5:]
    assert b"".join(bench.files.read(file, CHUNK_BYTES + 3)) == data[CHUNK_BYTES + 3 :]
    assert bench.redis.call("LRANGE", f"tokenspool:chunks:{file.id}", 0, -1) == [""]
    bench.files.delete(file.id)
    bench.move()
    assert bench.rows() == {}


def test_what_has_moved_counts_for_its_quota_until_it_is_deleted_or_expires(bench):
    used, large = with_quota(bench, 100_000), {"prompt": "a" * 30_000}
    turn(bench, turn(bench, "", "a" * 999, retention=70), "b", retention=90)
    bench.ended(ANN, request=large, images=[image_of(b"x" * 999)], retention=90, tokens=[1, 2])
    upload(bench, b"x" * 20_000, seconds=90)
    deleted, before = bench.ended(ANN, request=large), used()
    bench.move()
    assert used() == before
    with pytest.raises(StorageFullError):
        bench.submit(ANN, request=large)
    bench.store.delete(deleted)
    expired = bench.ended(ANN, request=large, retention=90)
    bench.move()
    bench.redis.advance(90)
    assert (bench.store.get(expired), bench.store.read(expired)) == (None, None)
    bench.redis.run("batches/adopt", "lease")
    bench.move()
    assert (bench.rows(), used()) == ({}, 0)


def test_a_redis_restored_from_before_some_moves_doubles_nothing(bench):
    used, first = with_quota(bench), turn(bench, "", "a", images=[image_of(b"x")])
    file, second = upload(bench, b"abc"), bench.submit(ANN, link=Link(first, [{"text": "b"}]))
    with bench.redis.commands() as client:
        backup = {name: client.dump(name) for name in client.scan_iter()}
    bench.store.cancel(second)
    third = turn(bench, second, "c")
    bench.move()
    before = bench.rows(), used()
    with bench.redis.commands() as client:
        client.flushdb()
        for name, value in backup.items():
            client.restore(name, 0, value)
    assert list(bench.store.newest()) == [third, second, first]
    assert bench.store.get(second).status == "queued"
    bench.store.cancel(second)
    bench.move()
    assert ((bench.rows(), used()), bench.in_redis("job", "link", "image")) == (before, set())
    assert (texts(bench, third), list(bench.files.read(file))) == ("abc", [b"abc"])


def test_large_things_are_erased_a_slice_at_a_time(bench, monkeypatch):
    monkeypatch.setattr(moves, "ENTRIES_PER_PIECE", 1)
    monkeypatch.setattr(erasure, "BYTES_AT_A_TIME", 1)
    job_id, file = bench.ended(tokens=[1]), upload(bench, b"x" * (CHUNK_BYTES + 1))
    kept = bench.ended()
    bench.move()
    bench.files.delete(file.id)
    bench.redis.run("jobs/delete", job_id)
    left = []
    while erase(bench.redis, bench.database):
        left.append(bench.rows()["pieces"])
        assert bench.store.get(job_id) is None
    assert (left, bench.rows()) == ([4, 3, 2, 1], {"jobs": 1, "pieces": 1})
    assert len(list(bench.store.events(kept))) == 1


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_moves_leave_some_of_the_disk_and_a_delete_gives_its_room_back(bench, monkeypatch):
    def with_free(size):
        usage = SimpleNamespace(free=SPARE_DISK_BYTES + size)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    def size():
        return sum(each.stat().st_size for each in bench.database.file.parent.glob("archive.db*"))

    large, _ = upload(bench, b"x" * 10**6), upload(bench, b"small")
    with_free(10**6)
    bench.move()
    assert bench.rows()["files"] == 1
    with_free(10**7)
    bench.redis.advance(10)
    bench.move()
    assert size() > 10**6
    with_free(0)
    bench.files.delete(large.id)
    with pytest.raises(DatabaseAwayError, match="nearly full"):
        bench.move()
    assert size() < 200_000


class Killed(BaseException):
    pass


@contextlib.contextmanager
def at_step(bench, number, act):
    """Act before the process's Nth call to Redis or the database. Gives whether it has."""
    steps, acted, engine, run = itertools.count(), [], bench.database._engine, bench.redis._guard

    def step(*_):
        if next(steps) == number:
            acted.append(True)
            act()

    bench.redis._guard = lambda: step() or run()
    event.listen(engine, "before_cursor_execute", step)
    try:
        with contextlib.suppress(Killed):
            yield acted
    finally:
        del bench.redis._guard
        event.remove(engine, "before_cursor_execute", step)


def kill(*_):
    raise Killed


def at_every_step(bench, act):
    """Yield a job, with a link and an image, whose move was struck at each step in turn."""
    for number in itertools.count():
        job_id = turn(bench, "", "a", images=[image_of(b"x")], tokens=[1, 2])
        job = bench.store.get(job_id)
        with at_step(bench, number, lambda job=job: act(job.id)) as acted:
            moves.move_jobs(bench.redis, bench.database, 0)
        if not acted:
            assert number > 15
            return
        yield job


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_move_loses_and_doubles_nothing(bench):
    used, sizes = with_quota(bench), set()
    for job in at_every_step(bench, kill):
        assert (bench.store.get(job.id), list(bench.store.newest())) == (job, [job.id])
        bench.redis.advance(10)
        moves.move_jobs(bench.redis, bench.database, 0)
        assert (bench.store.get(job.id), bench.in_redis(*OF_JOBS)) == (job, set())
        assert bench.rows() == {"jobs": 1, "pieces": 2, "links": 1, "images": 1, "holds": 1}
        sizes.add(used())
        bench.store.delete(job.id)
    assert len(sizes) == 1


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_files_move_loses_and_doubles_nothing(bench):
    data = random.Random(1).randbytes(CHUNK_BYTES + 7)
    for number in itertools.count():
        file = upload(bench, data)
        with at_step(bench, number, kill) as acted:
            moves.move_files(bench.redis, bench.database, 0)
        assert b"".join(bench.files.read(bench.files.get(file.id))) == data
        bench.redis.advance(10)
        bench.move()
        assert b"".join(bench.files.read(bench.files.get(file.id))) == data
        assert bench.rows() == {"files": 1, "pieces": 2}
        assert bench.redis.call("LRANGE", f"tokenspool:chunks:{file.id}", 0, -1) == [""]
        bench.files.delete(file.id)
        if not acted:
            break
    assert number > 8


@pytest.mark.slow
def test_a_kill_at_any_step_of_an_erasure_brings_nothing_back_and_leaves_nothing(bench):
    used = with_quota(bench)
    for number in itertools.count():
        job_id = turn(bench, "", "a", images=[image_of(b"x")], tokens=[1, 2])
        bench.move()
        with at_step(bench, number, kill) as acted:
            bench.store.delete(job_id)
        # A kill before the delete took hold leaves the job whole.
        if bench.store.get(job_id):
            assert (bench.token_ids(job_id), texts(bench, job_id)) == ([1, 2], "a")
            bench.store.delete(job_id)
        bench.move()
        assert (bench.rows(), bench.in_redis(*OF_JOBS, "tombstones"), used()) == ({}, set(), 0)
        if not acted:
            break
    assert number > 15


@pytest.mark.slow
def test_a_delete_at_any_step_of_a_move_stays_deleted(bench):
    def delete(job_id):
        bench.redis.run("jobs/delete", job_id)
        if not bench.database._engine.pool.checkedout():  # Else it would wait for the move's lock.
            erase(bench.redis, bench.database)

    for job in at_every_step(bench, delete):
        assert bench.store.get(job.id) is None
        erase(bench.redis, bench.database)
        assert (bench.rows(), bench.in_redis(*OF_JOBS, "tombstones")) == ({}, set())


@pytest.mark.slow
def test_a_move_never_replaces_anothers_copy_with_what_is_left_after_its_drop(bench):
    """The other has committed, and drops the job while this one reads it."""
    for number in itertools.count():
        job_id = bench.ended(ANN, images=[image := image_of(b"x")], tokens=[1, 2])
        with bench.database.writing() as connection:
            copies = moves._read_jobs(bench.redis, [job_id])
            moves.Writer(bench.redis, bench.database, connection).add_jobs([copies[job_id]])
        with at_step(
            bench, number, lambda i=job_id: bench.redis.run("archive/moved_jobs", i)
        ) as acted:
            moves.move_jobs(bench.redis, bench.database, 0)
        assert (bench.token_ids(job_id), bench.store.get(job_id).text) == ([1, 2], "<1><2>")
        assert bench.store.images.read("ann", image.digest) == b"x"
        bench.store.delete(job_id)
        if not acted:
            break
