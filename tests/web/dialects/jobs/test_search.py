import fakeredis

from tests.store_bench import Bench, SteppedClient
from tokenspool.tasks.jobs import listing
from tokenspool.tasks.jobs.filters import JobFilter
from tokenspool.tasks.jobs.words import Search


def test_jobs_are_found_by_id_and_by_words_of_their_prompt_text_and_metadata(http):
    first = http.run('Zwölf "Boxkämpfer"', max_tokens=1, metadata={"ticket-no": "ZX-81"})["id"]
    second = http.run('[say:"\\u004aagen"] zwölf')["id"]

    def found(words):
        page = http.get("/v1/jobs", params={"search": words}).json()
        return [job["id"] for job in page["data"]]

    assert found("ZWÖLF") == [second, first]
    assert found('"zwölf boxkämpfer"') == found("zx-81") == found("ticket-no") == [first]
    assert found("jagen") == found(second) == found(f"resp_{second[4:]}") == [second]
    assert found("zwölf seed") == found(f"job_{'0' * 40}") == found(second[-12:]) == []
    assert http.get("/v1/jobs", params={"search": "a" * 201}).json()["error"]["param"] == "search"


def test_a_search_stops_at_its_limit_and_says_where(monkeypatch):
    monkeypatch.setattr(listing, "MAX_JOBS_READ", 3)
    fake = fakeredis.FakeRedis(server=fakeredis.FakeServer(), decode_responses=True, protocol=2)
    bench = Bench(SteppedClient(fake.connection_pool))
    ids = [bench.submit(request={"prompt": "needle " + "x" * 300_000}) for _ in range(4)][::-1]
    looking = listing.Listing(bench.store, JobFilter(search=Search("needle")))
    assert ([job.id for job in looking.jobs()], looking.stopped_at) == (ids[:3], ids[2])
