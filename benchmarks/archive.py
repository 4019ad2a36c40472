"""A large archive against a small one, and its mover: python -m benchmarks.archive sqlite"""

import argparse
import asyncio
import random
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import accumulate
from statistics import median
from typing import Any
from urllib.parse import quote

from sqlalchemy import text

from benchmarks.postgres import Postgres
from benchmarks.rig import Rig, wait_for
from benchmarks.serving.callers import keep_calling
from benchmarks.serving.free_worker import MODEL
from benchmarks.serving.stage import Stage, report
from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.index import SPARE_BITS
from tokenspool.tasks.jobs.job import NewJob
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.tasks.jobs.store import Store
from tokenspool.tasks.jobs.submits import Admission
from tokenspool.tasks.redis.client import key

SMALL = 1000
ROUNDS = 60
# Words are as frequent as in a language: the Nth a Nth as often as the first.
WORDS = [f"w{rank}" for rank in range(1, 50_001)]
WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
# Only the three oldest jobs have these. Each word of the phrase is in every other job.
RARE_WORD, PHRASE = "needle", "haystack straw"
# Copy K of a job is K milliseconds older, and has a few terms of its own.
COPIES = """
WITH RECURSIVE copies (k) AS (SELECT 1 UNION ALL SELECT k + 1 FROM copies WHERE k < {copies})
INSERT INTO {table} SELECT {columns} FROM copies CROSS JOIN originals ORDER BY 1
"""
SAME = "owner, expires, charged, size, record, request, view, text"


def words(draw: random.Random, count: int) -> str:
    return " ".join(draw.choices(WORDS, cum_weights=WEIGHTS, k=count))


class Site(Stage):
    """A server with an archive, to which jobs move as soon as they end."""

    def __init__(self, rig: Rig, url: str):
        super().__init__(rig, "--database-url", url, "--archive-after", "0")
        self.store, self.database = Store(self.redis_client), Database(url)

    def end(self, prompts: list[str], made_at: int = 0) -> list[str]:
        """Store ended jobs in Redis, each with an idempotency key."""
        jobs = [NewJob(JobSpec([0], 9), 86400, {"prompt": each}) for each in prompts]
        for number, job in enumerate(jobs):
            if made_at:
                job.id = f"job_{made_at + number:014x}{job.id[18:]}"
            self.store.submit(MODEL.queue, [job], Admission(idempotency=secrets.token_hex(20)))
            self.store.cancel(job.id)
        return [each.id for each in jobs]

    def unmoved(self) -> int:
        return int(self.redis_client.call("ZCARD", key("unarchived", "job")))

    def until_moved(self) -> None:
        wait_for(lambda: not self.unmoved(), 600)

    def redis_bytes(self) -> int:
        client: Any = self.redis.client
        return sum(client.memory_usage(each, samples=0) or 0 for each in client.scan_iter())

    def multiply(self, first: str, copies: int) -> None:
        """Copy the rows of the jobs from `first` on, which is far quicker than making each."""
        is_sqlite = bool(self.database.file)
        time_of = f"((number >> {SPARE_BITS}) - k * {SMALL})"
        digits = f"printf('%014x', {time_of})" if is_sqlite else f"lpad(to_hex({time_of}), 14, '0')"
        new_id = f"'job_' || {digits} || substr(id, 19)"
        own = [
            f"((number / {2**SPARE_BITS} * {n} + k * 1000003) % 2147483647)" for n in (7, 11, 13)
        ]
        in_text, in_array = " || ' ' || ".join(own), ", ".join(own)
        terms = f"terms || {in_text}" if is_sqlite else f"terms || ARRAY[{in_array}]::integer[]"
        columns = {
            f"jobs (number, id, idempotency, terms, {SAME})": (
                f"number - k * CAST({SMALL << SPARE_BITS} AS BIGINT), {new_id}, idempotency || k,"
                f" {terms}, {SAME}"
            ),
            "pieces (name, number, data)": f"'log:' || {new_id}, last, data",
        }
        copying = [
            "CREATE TEMPORARY TABLE originals AS SELECT jobs.*, pieces.number AS last, data"
            f" FROM jobs JOIN pieces ON name = 'log:' || id WHERE id >= '{first}'",
            *(COPIES.format(copies=copies, table=k, columns=v) for k, v in columns.items()),
        ]
        in_sqlite = [
            "PRAGMA cache_size = -2000000",
            *copying,
            "INSERT INTO job_terms (job_terms) VALUES ('delete-all')",
            "INSERT INTO job_terms (rowid, terms) SELECT number, terms FROM jobs ORDER BY number",
        ]
        in_postgresql = [
            "SET maintenance_work_mem = '1GB'; SET work_mem = '1GB'; DROP INDEX job_terms",
            *copying,
            "CREATE INDEX job_terms ON jobs USING gin (terms) WITH (gin_pending_list_limit = 1024)",
            "ANALYZE",
        ]
        self.api.terminate()
        if is_sqlite:  # A write-ahead log of gigabytes is slow. The next connection turns it on.
            with self.database.reading() as connection:
                connection.execute(text("PRAGMA journal_mode = OFF")).all()
        with self.database.writing() as connection:
            for each in in_sqlite if is_sqlite else in_postgresql:
                connection.execute(text(each))
        self.database.close()
        self.api.start()
        self.api.says("Listening")

    def reconnect(self) -> None:
        self._connection.close()

    def fill(self, jobs: int, moved: int) -> list[str]:
        """Archive so many jobs, of which `moved` go through Redis. Return some of their ids."""
        draw, now = random.Random(1), time.time_ns() // 1000

        def prompts(count: int) -> list[str]:
            return [f"{PHRASE.split()[n % 2]} {words(draw, 20)}" for n in range(count)]

        self.end([f"{RARE_WORD} {PHRASE}"] * 3, made_at=now - 10**9)
        ids = self.end(prompts(SMALL), made_at=now - 10**6)
        self.until_moved()
        if copies := (jobs - moved) // SMALL:
            self.multiply(ids[0], copies)
        self.end(prompts(moved - SMALL))
        self.until_moved()
        steps = (SMALL * draw.randint(0, copies) for _ in ids)
        return [f"job_{int(i[4:18], 16) - n:014x}{i[18:]}" for i, n in zip(ids, steps, strict=True)]

    def count(self) -> int:
        with self.database.reading() as connection:
            return int(connection.execute(text("SELECT count(*) FROM jobs")).scalar_one())


def compare_sizes(new_site: Callable[[], Site], jobs: int, moved: int, pause: bool) -> None:
    sites = [new_site(), new_site()]
    ids = [sites[0].fill(SMALL, SMALL), sites[1].fill(jobs, moved)]
    if pause:
        input("Both archives are filled. Press Enter when the machine is quiet.\n")
    for site in sites:
        site.reconnect()

    def compare(what: str, small: float, large: float, form: str, target: str = "") -> None:
        report(what, f"{small:{form}}, {large:{form}}: {large / small:.2f}x", target)

    compare("Archived jobs", sites[0].count(), sites[1].count(), ",")
    compare("Redis's keys, bytes", sites[0].redis_bytes(), sites[1].redis_bytes(), ",", "1x")
    reads = {
        "Reading a job": ("/{id}", 0),
        "A page of the list": ("", 20),
        "A page far down the list": ("?after={id}&limit=3", 3),
        "A search for a rare word": (f"?search={RARE_WORD}", 3),
        "A search for a common word": (f"?search={WORDS[0]}", 20),
        "A search for a word of one job in thirty": (f"?search={WORDS[49]}", 20),
        "A search for a rare phrase of common words": (f"""?search={quote(f'"{PHRASE}"')}""", 3),
        "A search for common words that seldom meet": (f"?search={quote(PHRASE)}", 3),
    }
    for what, (path, expected) in reads.items():
        times: list[list[float]] = [[], []]
        for turn in range(2 * ROUNDS):  # They take turns, so that the machine's drift hits both.
            began, place = time.perf_counter(), turn % 2
            answer = sites[place].call("GET", f"/v1/jobs{path}".format(id=ids[place][turn]))
            times[place].append(1000 * (time.perf_counter() - began))
            if "status" not in answer and len(answer["data"]) != expected:
                raise RuntimeError(f"{what} gave {len(answer['data'])} jobs")
        compare(f"{what}, ms", median(times[0]), median(times[1]), ".1f", "2x")
    measure_mover(sites[1])


def measure_mover(site: Site) -> None:
    """Time the move of long jobs, and see how far it lags behind an API that takes all it can."""
    draw = random.Random(2)
    site.api.signal_all(signal.SIGSTOP)
    site.end([words(draw, 1000) for _ in range(1000)])
    began = time.perf_counter()
    site.api.signal_all(signal.SIGCONT)
    site.until_moved()
    report("Jobs of 1,000 words moved a second", f"{1000 / (time.perf_counter() - began):,.0f}")
    site.worker("--concurrency", "256")
    for turn in ("first", "second"):
        rate = asyncio.run(
            keep_calling(site.port, lambda: {"prompt": words(draw, 30), "max_tokens": 1}, 64, 10)
        )
        lag = f"{rate:,.0f}; {site.unmoved() / rate:.1f} s"
        report(f"Short jobs made a second, and the mover's lag after the {turn} 10 s", lag)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=("sqlite", "postgresql"))
    parser.add_argument("--jobs", type=int, default=1_000_000, help="in the large archive")
    parser.add_argument("--moved", type=int, default=5000, help="the others are copied in SQL")
    parser.add_argument("--pause", action="store_true", help="between filling and timing")
    arguments = parser.parse_args()
    with ExitStack() as stack:

        def new_site() -> Site:
            rig = stack.enter_context(Rig())
            if arguments.database == "sqlite":
                return Site(rig, f"sqlite:///{rig.folder}/archive.db")
            return Site(rig, Postgres(rig, "-c", "max_wal_size=8GB").url)

        compare_sizes(new_site, arguments.jobs, arguments.moved, arguments.pause)


if __name__ == "__main__":
    main()
