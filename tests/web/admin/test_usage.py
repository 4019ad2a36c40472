import csv
from contextlib import closing
from datetime import UTC, datetime

import pytest

from benchmarks.rig import wait_for
from tokenspool.tasks.archive.database import Database
from tokenspool.tasks.archive.usage import archived_tallies
from tokenspool.tasks.keys.usage import Selection
from tokenspool.web.admin.usage import _text


def rows(http, **query):
    return http.get("/v1/usage", params=query).raise_for_status().json()["data"]


def test_a_key_sees_its_own_usage_and_an_admin_sees_all_after_the_jobs_are_gone(locked, user):
    ann, bob = user(), user()
    jobs = [each.run("abc", max_tokens=4) for each in (ann, ann, bob, locked.admin)]
    for job in jobs:
        locked.admin.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    [own] = rows(ann)
    assert own == {
        "day": f"{datetime.fromtimestamp(jobs[0]['finished_at'], UTC):%Y-%m-%d}",
        "key": ann.key.id,
        "key_name": ann.key.name,
        "model": "scripted",
        "jobs": 2,
        **{name: 2 * count for name, count in jobs[0]["usage"].items() if name in own},
    }
    assert {row["key"] for row in rows(locked.admin)} >= {ann.key.id, bob.key.id, None}
    assert rows(locked.admin, key=ann.key.name, start=own["day"], end=own["day"]) == [own]
    assert rows(ann, model="other") == rows(ann, end="2020-01-01") == []
    assert ann.get("/v1/usage", params={"key": bob.key.id}).status_code == 404


@pytest.mark.parametrize(
    "bad", [{"start": "2027-02-30"}, {"end": "0"}, {"start": "2999-01-01"}, {"modle": "a"}]
)
def test_a_bad_filter_is_refused_by_its_name(locked, bad):
    response = locked.admin.get("/v1/usage", params=bad)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *bad)


def test_a_spreadsheet_reads_a_keys_name_as_text(locked, user):
    ann = user()
    locked.keys.update(ann.key, name='=SUM("é",1)')
    ann.run("a", max_tokens=2)
    answer = ann.get("/v1/usage?format=csv")
    [row] = csv.DictReader(answer.content.decode("utf-8-sig").splitlines())
    assert (row["key_name"], row["completion_tokens"]) == ('\'=SUM("é",1)', "2")
    risky, plain = ["+1", " -x", "@a", "007", "1e5", "3/4"], ["e", "a=b", "7B-chat"]
    assert list(map(_text, risky + plain)) == [f"'{each}" for each in risky] + plain


def test_usage_without_keys_is_read_from_the_archive_once_redis_has_none(deployment, database_url):
    http = deployment.simple("--database-url", database_url, "--archive-after", "0")
    http.run("a", max_tokens=3)
    [row], redis = rows(http), deployment.server.client
    assert (row["key"], row["jobs"], row["completion_tokens"]) == (None, 1, 3)
    with closing(Database(database_url)) as database:
        wait_for(lambda: archived_tallies(database, Selection(), 1))
    assert rows(http) == [row]
    redis.delete(*redis.keys("tokenspool:*usage*"))
    assert rows(http, model="scripted") == [row]
    assert rows(http, model="ripted") == []
