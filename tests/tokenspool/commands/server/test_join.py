"""`up --share` and `worker --join`, on two hosts that are network namespaces."""

import os
import signal
import subprocess

import pytest

from benchmarks.rig import TOKENSPOOL, is_alive, wait_for
from tests.deployment import SHORT_LEASE, logged, take_tokens, text_of
from tests.programs import needed
from tests.sharing import printed_address
from tests.tokenspool.commands.server.up.test_up import interrupt, start_up
from tokenspool.cli import main
from tokenspool.commands.server.join import as_on_first_machine
from tokenspool.errors import StartError
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.models.catalog import Catalog
from tokenspool.tasks.models.status import Report, Status

JOB = {"max_tokens": 1900, "seed": 3, "ignore_eos": True}
HUB = {"model": "org/big", "name": "big", "revision": "abc", "quantize": "int8"}
LOCAL = {"model": "/nowhere/small", "name": "small"}


def settings_for(*served, default=None, **given):
    reports = {e["name"]: Report(Status("loaded", options=e).dumps(), "0 none") for e in served}
    catalog = Catalog({}, chosen=default, supervised=reports)
    return as_on_first_machine(WorkerSettings(**given), set(given), catalog)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, HUB),
        ({"model": "org/big"}, HUB),
        ({"quantize": "fp8", "device": "1"}, HUB | {"quantize": "fp8", "device": "1"}),
        ({"model": "/copy", "name": "big"}, HUB | {"model": "/copy", "revision": None}),
        ({"model": "org/other"}, {"model": "org/other"}),
    ],
)
def test_the_options_that_are_not_given_are_the_first_machines(given, expected):
    assert settings_for(HUB, LOCAL, default="big", **given) == WorkerSettings(**expected)


def test_where_the_model_is_unclear_or_not_here_it_says_what_to_give():
    with pytest.raises(StartError, match=r"give the --model .* has big, small"):
        settings_for(HUB, LOCAL)
    with pytest.raises(StartError, match="give --model COPY --name small"):
        settings_for(LOCAL)


class Hosts:
    """Two namespaces, with a cable between them and no other way out."""

    def __init__(self):
        self._ip = needed("ip")
        self.first, self.second = (f"tokenspool-{os.getpid()}-{each}" for each in "ab")

    def ip(self, line, check=True):
        subprocess.run([self._ip, *line.split()], check=check)

    def connect(self):
        for host in (self.first, self.second):
            self.ip(f"netns add {host}")
        self.ip(f"-n {self.first} link add cable type veth peer name cable netns {self.second}")
        for number, host in enumerate((self.first, self.second), 1):
            self.ip(f"-n {host} address add 192.0.2.{number}/24 dev cable")
            self.ip(f"-n {host} link set lo up")
            self.set_cable("up", host)

    def set_cable(self, state, host):
        self.ip(f"-n {host} link set cable {state}")

    def tokenspool(self, host):
        return (self._ip, "netns", "exec", host, *TOKENSPOOL)


@pytest.fixture
def hosts():
    if os.geteuid():
        pytest.skip("network namespaces need root")
    made = Hosts()
    try:
        made.connect()
        yield made
    finally:
        for host in (made.first, made.second):
            made.ip(f"netns delete {host}", check=False)


@pytest.mark.slow
def test_a_second_machine_joins_outlasts_a_cut_and_a_restart_and_is_revoked(
    hosts, deployment, tiny_model
):
    def live():
        return {each["pid"] for each in http.workers()}

    def interrupted(cause):
        """Run a job on the second machine until `cause`, and then on the first."""
        wait_for(lambda: len(live()) == 3, 180, "three workers")
        [own] = live() - (theirs := live() & {each.pid for each in second.family()})
        os.kill(own, signal.SIGSTOP)
        wait_for(lambda: live() == theirs)
        with http.follow(job_id := http.submit("once", **JOB)) as events:
            seen = take_tokens(events, 3)
            second.signal_all(signal.SIGSTOP)  # Or so small a model might end the job first.
            cause()
            second.signal_all(signal.SIGCONT)
            os.kill(own, signal.SIGCONT)
            assert text_of(seen + logged(events)) == text
        assert http.job(job_id)["attempts"] >= 2

    data, small = deployment.folder / "data", ("--threads", "1", *SHORT_LEASE)
    options = ("--model", tiny_model, "--name", "tiny", "--devices", "cpu:1", *small)
    up = start_up(
        deployment, "--share", "0.0.0.0:7000", *options, program=hosts.tokenspool(hosts.first)
    )
    address = printed_address(up)
    assert str(address.place) == "192.0.2.1:7000"
    join = (*hosts.tokenspool(hosts.second), "worker", "--device", "cpu:1,cpu:1", *small)
    second = deployment.run(*join, env={"TOKENSPOOL_JOIN": address.url})
    # This test is on neither host. Redis's socket is a file, so an API of its own reaches that.
    deployment.redis_url = (data / "redis/url").read_text()
    http = deployment.client(deployment.api()).until_ready()
    text = http.run("once", **JOB)["text"]

    interrupted(lambda: hosts.set_cable("down", hosts.first))
    late = deployment.run(*join, "--join", address.url)
    assert (late.popen.wait(60), "check the host" in late.output) == (2, True)
    hosts.set_cable("up", hosts.first)

    interrupt(up)
    up.start()
    up.says("tokenspool machines show default")
    assert address.secret not in up.output
    http.until_ready()
    family = second.family()
    assert not any(address.secret in str(each.cmdline()) for each in family + up.family())
    interrupted(lambda: main(["machines", "revoke", "default", "--data-dir", str(data)]))
    assert (second.popen.wait(60), "revoked" in second.output.splitlines()[-1]) == (2, True)
    wait_for(lambda: not any(map(is_alive, family)))
    assert (address.secret in second.output, "Refused a call" in up.output) == (False, False)
    interrupt(up)
