import argparse
from pathlib import Path

import pytest

from tokenspool.commands.server import worker as worker_command
from tokenspool.commands.server.up.settings import UpSettings
from tokenspool.options import variable
from tokenspool.tasks.config.settings import ApiSettings, WorkerSettings

GPU = ("-f", "docker-compose.gpu.yml")
VLLM = ("-f", "docker-compose.vllm.yml")
PROFILES = ("--profile", "gpu1", "--profile", "monitoring")
EVERYTHING = (*GPU, *PROFILES)


def test_with_nothing_edited_it_is_redis_an_api_on_loopback_and_a_cpu_worker(compose):
    services = compose()["services"]
    assert services.keys() == {"redis", "api", "worker"}
    published = {name: each["ports"] for name, each in services.items() if "ports" in each}
    assert [(name, port["published"]) for name, [port] in published.items()] == [("api", "8000")]
    assert services["worker"]["environment"]["TOKENSPOOL_DEVICE"] == "cpu"
    assert "container_name" not in services["worker"]  # It would rule out --scale.
    assert int(services["api"]["stop_grace_period"].removesuffix("s")) > ApiSettings.grace + 2


@pytest.mark.parametrize("files", [GPU, VLLM])
def test_every_service_is_checked_restarted_private_and_has_its_files(compose, files):
    for name, service in compose(*files, *PROFILES)["services"].items():
        assert service["healthcheck"]["test"], name
        assert service["restart"] == "unless-stopped", name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ())), name
        mounted = [each["source"] for each in service.get("volumes", ()) if each["type"] == "bind"]
        assert all(Path(each).is_file() for each in mounted), name


@pytest.mark.parametrize("files", [GPU, VLLM])
def test_every_variable_is_a_setting_of_its_command(compose, files):
    for name, service in compose(*files, *PROFILES)["services"].items():
        kind = {"api": ApiSettings, "redis": UpSettings}.get(name)
        worker_command.add_arguments(parser := argparse.ArgumentParser())
        options = kind.__dataclass_fields__ if kind else [each.dest for each in parser._actions]
        given = {k for k, v in service.get("environment", {}).items() if "TOKENSPOOL" in k and v}
        assert given <= set(map(variable, options))


def test_each_gpu_has_one_worker_with_its_own_concurrency_and_all_share_a_cache(compose):
    assert compose(*GPU)["services"].keys() == {"redis", "api", "worker"}
    services = compose(*EVERYTHING, GPU0_CONCURRENCY=32, GPU1_CONCURRENCY=8)["services"]
    for name, gpu, slots in (("worker", "0", "32"), ("worker-gpu1", "1", "8")):
        worker = services[name]
        [device] = worker["deploy"]["resources"]["reservations"]["devices"]
        assert device["device_ids"] == [gpu]
        assert worker["environment"]["TOKENSPOOL_CONCURRENCY"] == slots
        assert worker["environment"]["TOKENSPOOL_DEVICE"] == "0"
        assert worker["build"]["args"] == {"TORCH_INDEX": ""}
        assert [each["source"] for each in worker["volumes"]] == ["redis", "cache"]


def test_each_kind_of_worker_has_its_own_image_and_the_torch_index_can_be_chosen(compose):
    index = "https://mirror.example/whl/cu126"
    cpu, gpu, attached = (compose(*files, TORCH_INDEX=index) for files in ((), GPU, VLLM))
    workers = [each["services"]["worker"] for each in (cpu, gpu, attached)]
    assert len({each["image"] for each in workers}) == 3
    # A name that is not on this host must never be taken from a registry.
    assert {each["pull_policy"] for each in workers} == {"never"}
    assert [each["build"].get("args") for each in workers] == [None, {"TORCH_INDEX": index}, None]


def test_each_gpu_has_a_vllm_and_a_worker_without_torch_that_is_attached_to_it(compose):
    plain = compose(*VLLM)["services"]
    assert plain.keys() == {"redis", "api", "worker", "vllm"}
    assert plain["vllm"]["command"][:2] == [WorkerSettings.model, "--max-model-len"]
    assert plain["worker"]["environment"]["TOKENSPOOL_MODEL"] == WorkerSettings.model

    chosen = {"TOKENSPOOL_MODEL": "org/large", "TOKENSPOOL_REVISION": "v2", "VLLM_API_KEY": "k"}
    services = compose(*VLLM, *PROFILES, **chosen, VLLM_ARGS="--max-num-seqs 64")["services"]
    for suffix, gpu in (("", "0"), ("-gpu1", "1")):
        engine, worker = services[f"vllm{suffix}"], services[f"worker{suffix}"]
        [device] = engine["deploy"]["resources"]["reservations"]["devices"]
        assert (device["device_ids"], "ports" in engine, "deploy" in worker) == (
            [gpu],
            False,
            False,
        )
        assert engine["command"][:3] == ["org/large", "--revision", "v2"]
        assert engine["command"][-2:] == ["--max-num-seqs", "64"]
        assert worker["build"]["target"] == "attached"
        settings = worker["environment"]
        assert settings["TOKENSPOOL_ENGINE_URL"] == f"unix://{engine['environment']['SOCKET']}"
        assert engine["environment"]["SOCKET"] == f"/sockets/vllm{suffix}.sock"
        assert (settings["TOKENSPOOL_MODEL"], settings["TOKENSPOOL_REVISION"]) == (
            "org/large",
            "v2",
        )
        assert settings["TOKENSPOOL_ENGINE_KEY"] == engine["environment"]["VLLM_API_KEY"] == "k"


def test_a_dot_env_file_reaches_the_services(compose):
    settings = {"TOKENSPOOL_API_KEY": "k", "TOKENSPOOL_PORT": 81, "TOKENSPOOL_RETENTION": 60}
    resolved = compose(*EVERYTHING, **settings, TOKENSPOOL_REDIS_MEMORY="6GB")
    assert resolved["services"]["redis"]["environment"] == {"TOKENSPOOL_REDIS_MEMORY": "6GB"}
    api, worker = (resolved["services"][name] for name in ("api", "worker"))
    assert [api["environment"][name] for name in settings] == ["k", "8000", "60"]
    assert api["ports"][0]["published"] == "81"
    assert worker["environment"]["TOKENSPOOL_API_KEY"] == ""
    assert resolved["services"]["prometheus"]["environment"] == {"KEY": "k"}


def test_the_archive_is_on_a_volume_of_the_api_alone_unless_another_database_is_named(compose):
    api = compose()["services"]["api"]
    assert api["environment"]["TOKENSPOOL_DATABASE_URL"] == "sqlite:////archive/archive.db"
    assert ("archive", "/archive") in [(each["source"], each["target"]) for each in api["volumes"]]
    services = compose(*GPU, TOKENSPOOL_DATABASE_URL="postgresql://db")["services"]
    urls = [services[each]["environment"]["TOKENSPOOL_DATABASE_URL"] for each in ("api", "worker")]
    assert urls == ["postgresql://db", ""]


def test_publishing_beyond_loopback_takes_away_leave_to_go_without_a_key(compose):
    api = compose("-f", "deploy/shared.yml", TOKENSPOOL_ALLOW_NO_KEY="true")["services"]["api"]
    assert ["host_ip" in port for port in api["ports"]] == [False]
    assert api["environment"]["TOKENSPOOL_ALLOW_NO_KEY"] == "false"


def test_no_secret_is_shipped_and_only_the_api_can_be_reached_over_the_network(compose):
    services = compose(*VLLM, *PROFILES)["services"]
    settings = [pair for each in services.values() for pair in each.get("environment", {}).items()]
    assert [name for name, value in settings if value and name.endswith(("KEY", "PASSWORD"))] == []
    assert services["api"]["environment"]["TOKENSPOOL_API_KEY_FILE"] == "/secrets/api-key"
    assert services["redis"]["network_mode"] == "none"
    assert "--uds" in services["vllm"]["entrypoint"][2]
