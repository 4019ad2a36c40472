"""The compose files' services, each in a container of its image, as its own user."""

import os
import subprocess

import pytest

from benchmarks.rig import free_port, wait_for
from tests.deploy.images import Images
from tests.deployment import Http, take_tokens, text_of
from tests.distributions import installed_files, source_files
from tests.programs import needed
from tests.tiny_gguf import save_as_gguf

pytestmark = [pytest.mark.images, pytest.mark.timeout(3600)]

TARGETS = ("api", "attached", "worker", "redis")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    if os.geteuid():
        pytest.skip("debootstrap and a chroot need root")
    programs, folder = (needed("buildah"), needed("debootstrap")), tmp_path_factory.mktemp("images")
    try:
        yield Images(*programs, folder)
    finally:
        subprocess.run(["rm", "-rf", "--one-file-system", folder], check=True)  # Some gigabytes.


@pytest.fixture(scope="module")
def containers(images):
    return {target: images.container(target) for target in TARGETS}


class Service:
    """One service in a container, on free loopback ports in place of its own."""

    def __init__(self, rig, described, container, port=0):
        def local(text):
            text = text.replace("0.0.0.0", "127.0.0.1")
            return f"{port}" if text == "8000" else text.replace(":8000", f":{port}")

        self._rig, self._container = rig, container
        self._options = [f"--env={k}={local(v)}" for k, v in described["environment"].items()]
        self._options += [f"--cap-drop={each}" for each in described["cap_drop"]]
        self._options += [self._volume(each) for each in described["volumes"]]
        # buildah cannot add a group, so the one that a service is given is its only one.
        self._options += [f"--user=10001:{each}" for each in described.get("group_add", ())]
        kind, *check = map(local, described["healthcheck"]["test"])
        self._check = ["sh", "-c", *check] if kind == "CMD-SHELL" else check
        self._command = described["command"]

    def _volume(self, mount):
        """As in Docker, a new volume begins as a copy of the image's folder."""
        folder = self._rig.folder / mount["source"]
        self._rig.folder.chmod(0o755)
        if not folder.exists():
            subprocess.run(
                ["cp", "-a", f"{self._container.root}{mount['target']}", folder], check=True
            )
        return f"--volume={folder}:{mount['target']}:{'ro' if mount.get('read_only') else 'rw'}"

    def exec(self, *command):
        inside = self._container.command(*command, options=self._options)
        return subprocess.run(inside, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def is_healthy(self):
        return self.exec(*self._check).returncode == 0

    def start(self):
        assert not self.is_healthy()
        self.process = self._rig.run(
            *self._container.command(*self._command, options=self._options)
        )

    def until_healthy(self):
        wait_for(self.is_healthy, 180, "the health check")
        assert self._main().uids().real != 0

    def stop(self):
        """Stop it as an engine does, with SIGTERM to its command. Return its exit status."""
        self._main().terminate()
        return self.process.popen.wait(60)

    def _main(self):
        return next(each for each in self.process.family() if "buildah" not in each.cmdline()[0])


def test_the_api_image_has_no_torch_the_cpu_image_no_cuda_and_none_is_root(containers):
    api, attached, worker = (
        containers[name].run("python -m pip list --format freeze").lower() for name in TARGETS[:3]
    )
    assert ("tokenspool" in api, "torch" in api, "transformers" in api) == (True, False, False)
    assert ("transformers" in attached, "torch" in attached) == (True, False)
    assert "torch==" in worker
    assert not any(name in worker for name in ("nvidia", "cuda", "triton", "pytest"))
    containers["worker"].run("python -m pip check")
    assert {each.run("id -u") for each in containers.values()} == {"10001", "999"}


def test_the_images_hold_the_whole_package_under_one_name(containers):
    for each in containers.values():
        [packages] = each.root.glob("opt/venv/lib/*/site-packages")
        assert installed_files(packages, "tokenspool") == source_files()


def test_the_services_get_healthy_and_stream_and_resume_a_job(
    deployment, compose, containers, tiny_model
):
    containers["worker"].add(tiny_model, "/model")
    described = compose(TOKENSPOOL_MODEL="/model", TOKENSPOOL_THREADS=1)["services"]
    port = free_port()
    store, api, worker = (
        Service(deployment, each, containers[each["build"]["target"]], port)
        for each in (described["redis"], described["api"], described["worker"])
    )
    store.start()
    store.until_healthy()
    said = store.exec("redis-cli", "config", "get", "appendfsync").stdout
    assert said.split() == ["appendfsync", "always"]
    worker.start()
    api.start()
    api.until_healthy()
    worker.process.says("serves")
    worker.until_healthy()
    assert worker.exec("ls", "/cache/kernels").stdout, "it compiled no kernels"

    with Http(f"http://127.0.0.1:{port}") as http:
        assert http.get("/v1/jobs").status_code == 401
        admin = api.process.says(r"Your API key.*\s+(\w+)")[1]
        http.headers["Authorization"] = f"Bearer {admin}"
        for path in ("/", "/client.js", "/page/style.css", "/metrics"):
            assert http.get(path, headers={"Host": "api:8000"}).status_code == 200
        job_id = http.submit("Once upon a time", max_tokens=40, ignore_eos=True)
        with http.follow(job_id) as events:
            first = take_tokens(events, 5)
        text = http.result(job_id)["text"]

        for each in (api, store):
            assert each.stop() == 0
        for each in (store, api):
            each.start()
            each.until_healthy()
        assert admin not in api.process.output
        assert text_of(first + http.events(job_id, after=5)) == text

        secret = api.exec("tokenspool", "keys", "create", "alice").stdout.strip()
        http.headers["Authorization"] = f"Bearer {secret}"
        assert http.run("a", max_tokens=2)["status"] == "completed"
        assert http.get(f"/v1/jobs/{job_id}").status_code == 404
    assert worker.stop() == 0
    assert not worker.is_healthy()


def test_the_worker_of_the_vllm_file_serves_from_its_image_without_torch(
    deployment, compose, containers, tiny_model, tmp_path
):
    """llama-server stands in for vLLM, which takes minutes to start."""
    gguf, sockets = save_as_gguf(tiny_model, tmp_path / "tiny.gguf"), deployment.folder / "sockets"
    described = compose("-f", "docker-compose.vllm.yml", TOKENSPOOL_MODEL="/model")["services"]
    store = Service(deployment, described["redis"], containers["redis"])
    store.start()
    store.until_healthy()
    deployment.redis_url = f"unix://{deployment.folder}/redis/redis.sock"
    sockets.mkdir()
    engine = (needed("llama-server"), "--model", str(gguf), "--host", f"{sockets}/vllm.sock")
    deployment.run("sh", "-c", 'umask 0 && exec "$@" --threads 1', "sh", *engine)
    described["worker"]["environment"]["TOKENSPOOL_ENGINE"] = "llama-server"
    container = containers[described["worker"]["build"]["target"]]
    container.add(tiny_model, "/model")
    worker = Service(deployment, described["worker"], container)
    worker.start()
    http = deployment.client(deployment.api())
    worker.process.says("Worker .* serves")
    worker.until_healthy()
    assert http.run("Once upon a time", max_tokens=5)["status"] == "completed"
