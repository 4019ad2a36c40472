"""The Helm chart, in a real API server."""

import re
import shutil
from contextlib import closing

import psycopg
import pytest
import yaml

from benchmarks.rig import ROOT, Rig, wait_for
from tests import batching
from tests.deploy.cluster import CHART, Cluster, Namespace, helm
from tests.deploy.node import Node, may_reach
from tests.deployment import Http
from tests.store_bench import Bench
from tests.tokenspool.commands.server.up.test_erasure import ended_job, is_on_disk
from tokenspool.cli import parser_for
from tokenspool.tasks.redis.library import FORMAT
from tokenspool.tasks.start import connect

IMAGES = {"api": {"image": "api:1"}, "worker": {"image": "worker:1"}}
LEAST = IMAGES | {"models": {"m": {"model": "org/m"}}}


def example():
    page = (ROOT / "docs/operate/kubernetes.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])


@pytest.fixture(scope="module")
def cluster():
    with Rig() as rig, closing((started := Cluster(rig)).http):
        yield started


def assert_admitted(namespace):
    """Every workload's pod meets the namespace's standard, and has options that exist."""
    for name, workload in namespace.workloads().items():
        pod = workload["spec"]["template"]
        claims = [
            each["metadata"]["name"] for each in workload["spec"].get("volumeClaimTemplates", ())
        ]
        volumes = [{"name": each, "persistentVolumeClaim": {"claimName": each}} for each in claims]
        spec = pod["spec"] | {"volumes": pod["spec"].get("volumes", []) + volumes}
        asked = {"metadata": {"name": name}, "spec": spec}
        namespace.ask("POST", "pods", json=asked, params={"dryRun": "All"})
        container = spec["containers"][0]
        if container.get("command", [""])[0] == "tokenspool":
            parser_for(container["command"][1]).parse_args(container["args"])


@pytest.mark.slow
def test_jobs_wait_for_the_first_worker_and_outlast_an_upgrade_and_a_restart(
    cluster, deployment, tiny_model
):
    model = {
        "model": "/models",
        "name": "org/tiny.1+",
        "gpus": 0,
        "options": {"threads": 1},
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        "autoscaling": {"enabled": True, "backlogPerWorker": 20},
    }
    values = IMAGES | {"models": {"tiny": model}}
    namespace = Namespace(cluster, "running")
    namespace.install(values)
    assert_admitted(namespace)
    node = Node(deployment, namespace, {"models": tiny_model})
    redis, database = (node.pod(each).start().until_ready() for each in ("redis", "postgresql"))
    said = redis.exec("redis-cli", "-p", "6379", "config", "get", "appendfsync").stdout
    assert said.split() == ["appendfsync", "always"]
    publisher, api = node.pod("publish").start(), node.pod("api").start().until_ready()
    assert publisher.process.popen.wait(180) == 0
    assert node.scale("llm-tiny") == 0

    with Http(node.resolve("http://llm-api.running.svc:8000")) as http:
        assert http.get("/v1/jobs").status_code == 401
        http.headers["X-Api-Key"] = node.secret("llm-secrets", "api-key")
        job_id = http.submit("Once upon a time", max_tokens=5)
        assert node.scale("llm-tiny") == 1
        batch_id = batching.create(http, batching.lines_of([{"prompt": "a", "max_tokens": 1}] * 50))
        wait_for(lambda: node.scale("llm-tiny") == 3)

        namespace.install(values | {"api": {"image": "api:2", "options": {"archive-after": 0}}})
        assert namespace.all("deployments")[f"llm-worker-tiny-v{FORMAT}"]["spec"]["replicas"] == 3
        assert (api.stop(), redis.stop()) == (0, 0)
        assert not any(redis.passes(each) for each in redis.probes)
        redis.start().until_ready()
        node.pod("api").start().until_ready()

        worker = node.pod("worker").start()
        assert not worker.passes(worker.container["startupProbe"])
        worker.process.says("serves")
        worker.until_ready()
        assert (job := http.result(job_id))["status"] == "completed"
        assert batching.ended(http, batch_id)["request_counts"]["completed"] == 50
        assert node.scale("llm-tiny") == 0
        assert worker.stop() == 0
        assert not worker.passes(worker.container["readinessProbe"])

        with psycopg.connect(
            database.process.url, dbname="tokenspool", port=database.port("postgresql")
        ) as archive:
            wait_for(
                lambda: archive.execute("SELECT 1 FROM jobs WHERE id = %s", [job_id]).fetchone()
            )
        assert http.job(job_id)["text"] == job["text"]
        http.headers["X-Api-Key"] = api.exec("tokenspool", "keys", "create", "ann").stdout.strip()
        http.submit("Once more")
        assert node.scale("llm-tiny") == 1

    of = {each.split("-")[1]: workload for each, workload in namespace.workloads().items()}
    assert not may_reach(namespace, of["worker"], of["postgresql"], "postgresql")
    assert not may_reach(namespace, of["postgresql"], of["redis"], "redis")
    assert not {"PGPASSWORD", "TOKENSPOOL_API_KEY"} & worker.env.keys()


@pytest.mark.slow
def test_deleted_text_leaves_the_file_of_the_charts_redis(cluster, deployment):
    namespace = Namespace(cluster, "erasing")
    namespace.install(LEAST)
    node = Node(deployment, namespace)
    eraser = node.pod("redis", 1)
    eraser.container["args"] = [eraser.container["args"][0].replace("sleep 300", "sleep 0.1")]
    eraser.start()
    redis = node.pod("redis").start().until_ready()
    url = f"redis://:{redis.env['REDISCLI_AUTH']}@127.0.0.1:{redis.port('redis')}"
    bench, folder = Bench(connect(url)), redis.folder("data")
    bench.redis.call("CONFIG", "SET", "rdbcompression", "no")
    for job_id, text in [ended_job(bench), ended_job(bench)]:
        assert is_on_disk(folder, text)
        bench.store.delete(job_id)
        wait_for(lambda text=text: not is_on_disk(folder, text))
    assert (bench.redis.info()["aof_rewrites"], eraser.stop()) == (2, 0)


@pytest.mark.slow
def test_the_manuals_example_is_admitted_and_a_new_store_format_replaces_its_deployments(
    cluster, tmp_path
):
    namespace, older = Namespace(cluster, "example"), shutil.copytree(CHART, tmp_path / "chart")
    described = yaml.safe_load((CHART / "Chart.yaml").read_text())
    described["annotations"]["storeFormat"] = str(FORMAT - 1)
    (older / "Chart.yaml").write_text(yaml.dump(described))
    namespace.install(example(), older)
    before, made = namespace.all("deployments"), namespace.all("secrets")["llm-secrets"]["data"]
    assert len(set(made.values())) == 4

    assert "llm-secrets" in namespace.install(example())
    assert_admitted(namespace)
    after = namespace.all("deployments")
    assert (len(after), before.keys() & after.keys()) == (len(before), set())
    assert all(name.endswith(f"-v{FORMAT}") for name in after)
    [scaled] = namespace.all("scaledobjects").values()
    assert scaled["spec"]["scaleTargetRef"]["name"] in after
    assert namespace.all("secrets")["llm-secrets"]["data"] == made


@pytest.mark.slow
def test_with_its_users_stores_and_secrets_it_makes_none_and_each_model_has_its_own_gpus(cluster):
    namespace = Namespace(cluster, "own")
    big = {"model": "org/big", "gpus": 2, "adapters": {"legal": "org/legal"}}
    big |= {"autoscaling": {"enabled": True}, "options": {"engine-args": "--seed 1"}}
    small = {"model": "org/small", "gpus": 0, "replicas": 0, "options": {"kv-tokens": 2_000_000}}
    shared = {"image": "w", "hfTokenSecret": "hub", "pod": {"nodeSelector": {"pool": "a"}}}
    namespace.install(
        {
            "api": {"image": "a", "options": {"cors-origin": ["https://a.b", "https://c.d"]}},
            "worker": shared,
            "models": {"big": big, "small": small},
            "existingSecret": "keys",
            "redis": {"urlSecret": "store"},
            "postgresql": {"urlSecret": "database"},
            "ingress": {"enabled": True, "host": "llm.example.com", "tlsSecret": "tls"},
        }
    )
    assert_admitted(namespace)
    assert namespace.all("statefulsets") == {}
    assert "llm-secrets" not in namespace.all("secrets")
    api, big, small = map(Node(None, namespace).pod, ("api", "worker-big", "worker-small"))

    def secrets_of(pod):
        variables = filter(lambda each: "valueFrom" in each, pod.container["env"])
        return {each["valueFrom"]["secretKeyRef"]["name"] for each in variables}

    assert (secrets_of(api), secrets_of(big)) == ({"keys", "store", "database"}, {"store", "hub"})
    assert "--expect-model=org/big,legal,org/small" in api.container["args"]
    [trigger] = namespace.all("scaledobjects")["llm-big"]["spec"]["triggers"]
    assert trigger["metadata"]["url"].endswith("?model=org%2Fbig%2Clegal")
    assert big.container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert ("--device=0+1" in big.container["args"], len(big.spec["tolerations"])) == (True, 1)
    assert {"--device=cpu", "--kv-tokens=2000000"} <= set(small.container["args"])
    assert "limits" not in small.container["resources"]
    assert big.spec["nodeSelector"] == small.spec["nodeSelector"] == {"pool": "a"}
    [rule] = namespace.all("ingresses")["llm-api"]["spec"]["rules"]
    assert rule["http"]["paths"][0]["backend"]["service"]["name"] in namespace.all("services")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({}, "set api.image"),
        (IMAGES, "name a model"),
        (LEAST | {"models": {"m": {"model": "org/m", "gpu": 2}}}, "gpu"),
        (LEAST | {"redis": {"maxmemory": "2Gi"}}, "maxmemory"),
        (LEAST | {"ingress": {"enabled": True}}, "needs ingress.host"),
        (LEAST | {"api": {"image": "a", "options": {"api-key": "k"}}}, "set existingSecret"),
        (
            LEAST | {"worker": {"image": "w", "autoscaling": {"minReplicas": 5}}},
            "above maxReplicas",
        ),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(tmp_path, values, named):
    done = helm(tmp_path, "template", "llm", CHART, values=values)
    assert (done.returncode, named in done.stderr) == (1, True), done.stderr
