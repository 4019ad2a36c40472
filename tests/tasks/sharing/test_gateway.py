"""What a joined machine can do through a real gateway, and what it cannot."""

import contextlib
import json
import math
import re
import socket
from dataclasses import replace

import pytest
from redis import ResponseError

from benchmarks.rig import ROOT, free_port, wait_for
from tests.batching import create, ended, lines_of
from tests.deployment import Deployment, logged, take_tokens, text_of
from tests.pictures import describe, inline, picture
from tests.receiver import SECRET, Receiver
from tests.scripted_worker import undisturbed
from tests.sharing import start_gateway
from tests.store_bench import model_of
from tokenspool.cli import main
from tokenspool.tasks.errors import RedisAwayError, RedisDeniedError
from tokenspool.tasks.jobs.events import next_check, store_token
from tokenspool.tasks.jobs.leases import Append, Leases
from tokenspool.tasks.keys.store import Keys
from tokenspool.tasks.models.model import Offer
from tokenspool.tasks.models.registry import Registry
from tokenspool.tasks.redis.client import key
from tokenspool.tasks.sharing import connection
from tokenspool.tasks.sharing.address import Place
from tokenspool.tasks.sharing.gateway import MAX_STRANGERS
from tokenspool.tasks.sharing.protocol import MAX_COMMAND_BYTES
from tokenspool.tasks.sharing.rights import FUNCTIONS
from tokenspool.tasks.start import connect

SLOW = "[pace:0.01]"
REFUSED = [
    *("HGETALL tokenspool:keys", "HSET tokenspool:keys digest admin", "HGETALL tokenspool:added"),
    *("HGET tokenspool:store secret", "HSET tokenspool:store secret known"),
    *("HGETALL tokenspool:usage:alice", "DEL tokenspool:usage:alice"),
    *("HSET tokenspool:orders model load", "HSET tokenspool:added model {}"),
    *(
        "HGET tokenspool:job:1 webhook",
        "HGETALL tokenspool:job:1",
        "HSET tokenspool:job:1 owner me",
    ),
    *("HGET tokenspool:delivery:1 webhook", "ZRANGE tokenspool:index:*:completed 0 -1"),
    *("LPUSH tokenspool:queue:other task", "BRPOP tokenspool:queue:a tokenspool:keys 1"),
    *("SUBSCRIBE tokenspool:ends", "SUBSCRIBE tokenspool:present:a tokenspool:ends"),
    *("PSUBSCRIBE *", "PUBLISH tokenspool:ends 1", "MONITOR", "KEYS *", "SCAN 0", "SYNC"),
    *("CONFIG GET dir", "CONFIG SET maxmemory 0", "ACL LIST", "ACL SETUSER me on", "INFO"),
    *("FUNCTION LIST", "FUNCTION FLUSH", "FUNCTION LOAD code", "EVAL return 0", "SCRIPT FLUSH"),
    *(
        "FLUSHALL",
        "SELECT 1",
        "MULTI",
        "HELLO 3",
        "AUTH default x",
        "CLIENT LIST",
        "config get dir",
    ),
]


class Typed:
    """An argument, and what it must not be."""

    def __init__(self, right, *wrong):
        self.right, self.wrong = right, wrong


@pytest.fixture(scope="module")
def first(redis_program):
    with Deployment() as shared:
        shared.server = shared.redis()
        shared.gateway = start_gateway(shared)
        yield shared


@pytest.fixture
def joined(first):
    redis = connect(first.gateway.address.url)
    yield redis
    redis.pool.disconnect()


def add_machine(gateway, name):
    assert gateway.machines.add(name)
    return gateway.machines.address(name)


def test_every_other_command_is_refused_before_it_reaches_redis(first, joined):
    first.server.client.config_resetstat()
    for command in REFUSED:
        with pytest.raises(RedisDeniedError, match=f"may not run {command.split()[0]}"):
            joined.call(*command.split())
    assert set(first.server.client.info("commandstats")) == {"cmdstat_config|resetstat"}


def test_only_a_workers_functions_can_be_called(joined):
    verbs = re.findall(r"^register\('(\S+)'", joined.library.code, re.MULTILINE)
    assert set(FUNCTIONS) < set(verbs)
    subjects = {verb.partition("/")[0] for verb in FUNCTIONS}
    assert subjects == {"jobs", "models", "monitoring"}
    assert not {"jobs/submit", "jobs/get", "models/add", "models/order"} & set(FUNCTIONS)
    for verb in set(verbs) - set(FUNCTIONS):
        with pytest.raises(RedisDeniedError):
            joined.run(verb)
    with pytest.raises(RedisDeniedError):
        joined.call("FCALL", joined.library.function("models/catalog"), 0, 10**9)


def test_each_function_that_a_workers_leases_call_is_allowed():
    called = re.findall(r'"(jobs/\w+)"', (ROOT / "tasks/jobs/leases.py").read_text())
    assert len(called) > 5
    assert set(called) <= set(FUNCTIONS)


def test_the_gateway_loads_the_library_and_passes_any_bytes_and_errors_on(first, joined):
    first.server.client.function_flush()
    assert joined.run("models/workers") == []
    first.server.client.hset(key("image", "", "a"), "0", data := bytes(range(256)) * 4096)
    first.server.client.set(key("running", "a"), "text")
    with joined.commands() as client:
        assert client.execute_command("HGET", key("image", "", "a"), 0, NEVER_DECODE=True) == data
        assert client.hget(key("image", "", "a"), "1") is None
    with pytest.raises(ResponseError, match=r"^WRONGTYPE"):
        joined.call("HKEYS", key("running", "a"))


def test_revoking_one_machine_closes_even_its_silent_connections_and_no_others(first, joined):
    rented = connect(add_machine(first.gateway, "rented").url)
    rented.call("SUBSCRIBE", channel := key("present", "rented"))
    assert first.server.client.pubsub_numsub(channel) == [(channel, 1)]
    assert first.gateway.machines.revoke("rented")
    wait_for(lambda: first.server.client.pubsub_numsub(channel) == [(channel, 0)])
    add_machine(first.gateway, "rented")
    with pytest.raises(RedisAwayError, match="revoked"):
        rented.call("PING")
    assert joined.call("PING") == "PONG"


def test_each_wrong_way_to_join_names_its_cause(first, capsys, monkeypatch):
    def refusal(url, *more):
        assert main(["worker", "--join", url, *more]) == 2
        said = capsys.readouterr().err
        assert good.secret not in said + first.gateway.output.partition("--join")[0]
        return said

    good = first.gateway.address
    monkeypatch.setattr("tokenspool.commands.server.worker.configure_logging", lambda *_: None)
    assert "copy all of it" in refusal(good.url[:-1])
    assert "not the one that the address pins" in refusal(replace(good, pin="a" * 52).url)
    assert "revoked or wrong" in refusal(replace(good, secret="0" * 48).url)
    assert "revoked or wrong" in refusal(replace(good, name="nobody").url)
    assert "port is closed" in refusal(replace(good, place=Place("127.0.0.1", free_port())).url)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        other = replace(good, place=Place(*silent.getsockname()))
        assert "the port of --share" in refusal(other.url)
    assert "cannot go with --join" in refusal(good.url, "--on-demand")
    assert "give the --model" in refusal(good.url)
    monkeypatch.setattr(connection, "release", lambda: "0.0.1")
    assert "the joining one 0.0.1; install the same release" in refusal(good.url)
    assert first.gateway.output.count(good.secret) == 1


@pytest.mark.parametrize("sent", [b"PING\r\n", b"*1\r\n$%d\r\n" % (MAX_COMMAND_BYTES + 1)])
def test_what_is_no_command_or_too_large_ends_its_connection(joined, sent):
    link = joined.pool.get_connection()
    link.send_packed_command([sent])
    with pytest.raises(Exception, match="closed by server"):
        link.read_response()
    assert joined.call("PING") == "PONG"


def test_a_joined_machine_replaces_its_own_template_and_not_the_first_machines(first, joined):
    def publish(registry, template):
        model = model_of("templated")
        registry.publish(replace(model, name=replace(model.name, chat_template=template)), Offer(9))
        return own.model(model.queue).name.chat_template

    own, rented = Registry(connect(first.redis_url)), Registry(joined)
    turns = [(rented, "a"), (rented, "b"), (own, "c"), (rented, "d"), (own, "e")]
    assert [publish(*turn) for turn in turns] == ["a", "b", "c", "c", "e"]


def test_connections_that_never_greet_make_way(first):
    with contextlib.ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(first.gateway.address.place, 30))
            for _ in range(MAX_STRANGERS)
        ]
        connect(first.gateway.address.url).pool.disconnect()
        assert silent[0].recv(1) == b""


def test_every_kind_of_job_runs_on_a_joined_worker_with_nothing_refused(deployment):
    server, gateway = deployment.redis(), start_gateway(deployment)
    store = connect(deployment.redis_url)
    secret, alice = Keys(store).create("alice", max_storage=10**9)
    api = deployment.api("--webhook-secret", SECRET, "--webhook-allow", "127.0.0.1")
    http = deployment.client(api, headers={"Authorization": f"Bearer {secret}"})
    deployment.redis_url = add_machine(gateway, "rented").url
    rented = deployment.scripted_worker("--vision")
    deployment.redis_url = gateway.address.url
    others = [deployment.scripted_worker("--task", task) for task in ("embed", "rerank")]
    assert all(each.id for each in (rented, *others))
    wait_for(lambda: len(http.get("/ready").json().get("models", ())) == 3)
    assert main(["health", "--join", gateway.address.url]) == 0

    with Receiver() as receiver:
        job_id = http.submit("[read:0.3]", max_tokens=5, webhook_url=receiver.url)
        assert text_of(http.events(job_id)) == undisturbed("[read:0.3]", 5)
        receiver.until(1)
    image = inline(picture())
    seen = http.run(messages=[{"role": "user", "content": [image]}])
    assert describe(picture()) in seen["text"]
    scored = {"prompt": "a b", "max_tokens": 1, "logprobs": 1, "echo": True}
    assert http.post("/v1/completions", json=scored).status_code == 200
    assert http.run("[fail:1]")["status"] == "failed"
    assert http.cancel(http.submit("[hold:1]"))["status"] == "cancelled"
    assert len(http.post("/v1/embeddings", json={"input": ["a", "b"]}).json()["data"]) == 2
    ranked = http.post("/v1/rerank", json={"query": "a", "documents": ["b", "c"]})
    assert len(ranked.json()["results"]) == 2
    batch = ended(http, create(http, lines_of([{"prompt": "a", "max_tokens": 1}] * 2)))
    assert batch["request_counts"]["completed"] == 2
    assert Keys(store).usage(alice)["completion_tokens"] > 5
    wait_for(lambda: server.client.info()["blocked_clients"] == 3, what="Celery's consumers")

    with http.follow(job_id := http.submit(SLOW, max_tokens=100)) as events:
        tokens = take_tokens(events, 3)
        gateway.machines.revoke("rented")
        heir = deployment.scripted_worker("--vision")
        assert text_of(tokens + logged(events)) == undisturbed(SLOW, 100)
    rented.says("revoked")
    assert (http.job(job_id)["attempts"], heir.terminate()) == (2, 0)
    assert "Refused a call" not in gateway.output

    # An ended job has no lease, and a machine that knows its id cannot write to it with none.
    leases = Leases(connect(gateway.address.url), "", Offer(1), "")
    late = Append(job_id, "", 100, 0, "", "", finish_reason="stop")
    assert leases.append([late]).lengths == [None]
    assert http.job(job_id)["finish_reason"] == "length"


def test_no_malformed_argument_of_a_workers_calls_is_stored_or_fails_others(deployment):
    def call(verb, *arguments):
        """Make the call with each argument spoilt in turn, then cut short, and then as it is."""
        for place, argument in enumerate(arguments):
            for spoilt in argument.wrong if isinstance(argument, Typed) else ():
                with pytest.raises(ResponseError, match=f"of {verb} is missing or malformed"):
                    joined.run(
                        verb, *map(right, [*arguments[:place], spoilt, *arguments[place + 1 :]])
                    )
        with pytest.raises(ResponseError, match="missing"):
            joined.run(verb, *map(right, arguments[:-1]))
        answer = joined.run(verb, *map(right, arguments))
        for path in ("/ready", "/metrics", "/v1/status", "/v1/workers", "/v1/models", "/v1/jobs"):
            assert http.get(path).status_code == 200, (verb, path)
        return answer

    def right(argument):
        return argument.right if isinstance(argument, Typed) else argument

    def number(value):
        return Typed(value, "", "x", "1.5", "01", "9" * 30)

    deployment.redis()
    gateway, http = start_gateway(deployment), deployment.client(deployment.api())
    deployment.scripted_worker()
    http.until_ready()
    registry = Registry(joined := connect(gateway.address.url, lease=60))
    served = Registry(connect(deployment.redis_url)).model(registry.catalog().find(None).queue)
    model, offer = replace(served, name=replace(served.name, id="rented")), str(Offer(100))
    queue, worker = model.queue, Typed("w", "a b", "a\nb", b"\xff")
    offer, name = Typed(offer, "", "100", "x/y/z"), Typed("rented", "", b"\xff")

    call("models/loading", worker, name, number(1000))
    fields = model.stored_fields()
    wrong = {0: ["seen"], 1: ["other"], 5: ["x"], 7: ["x"], 9: ["", "{}"], 11: [b"\xff"]}
    fields = [Typed(each, *wrong.get(place, ())) for place, each in enumerate(fields)]
    call("models/publish", queue, name, offer, worker, Typed(1, 0), *fields)
    report = {"model": "rented", "host": "h", "pid": 1, "concurrency": 1, "memory_bytes": 1}
    others = [{}, [], report | {"concurrency": "1"}, report | {"kv_tokens": "x"}]
    report = Typed(*map(json.dumps, [report, *others, report | {"x": math.nan}]), "{")
    call("jobs/beat", queue, worker, offer, number(1), number(1), report, Typed("", "x"))
    said = Typed('["rented","h",1,"cause","detail"]', "x", "[]", "{}")
    call("monitoring/trouble", "", said, number(1000))

    job_id = http.submit("a", model="rented", max_tokens=5)
    call("jobs/claim", queue, worker, offer, "l", number(1), number(1), number(1), 0, 0)
    call("jobs/prompt_progress", job_id, "l0", Typed("1 2", "", "1", "a b"))
    call("jobs/stage", job_id, "l0", number(0), Typed("[", b"\xff"))
    entry = Typed(
        store_token(1, "a", next_check(0, 1)), "", "{}", "[1,2,3]", '["1","a",3]', "[[0],[]]"
    )
    error = Typed('{"code":"c","message":"m"}', "", "x", "{}")
    tokens = (number(0), Typed(1, 10**6, -1), entry, Typed("a", b"\xff"), Typed('""', "", "1"))
    ending = (Typed("error", 'a"b'), error)
    call("jobs/add_vectors", "job_gone", "l0", number(0), number(1), *ending, b"\xff")
    call("jobs/append", "", job_id, "l0", *tokens, number(0), number(0), *ending)
    assert (http.job(job_id)["text"], http.job(job_id)["error"]["code"]) == ("a", "c")
    call("jobs/release", queue, worker, Typed("released", "a b"))

    # The gateway does not load a tokenizer, which takes seconds.
    broken = replace(model, identity=replace(model.identity, tokenizer="{}"))
    joined.run("models/publish", queue, "rented", offer.right, "w", 1, *broken.stored_fields())
    assert http.get("/ready").status_code == 200
    call("jobs/leave", queue, worker)
    assert http.run("a", model=served.name.id, max_tokens=2)["status"] == "completed"
