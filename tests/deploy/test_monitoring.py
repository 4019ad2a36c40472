import json
import re

import pytest
import yaml

from benchmarks.rig import ROOT, free_port, wait_for
from tests.deployment import Http
from tests.programs import needed, until_listening


@pytest.mark.real_worker
@pytest.mark.slow
def test_prometheus_scrapes_with_a_key_and_every_query_shown_to_users_finds_data(
    deployment, tiny_model, compose
):
    program, port = needed("prometheus"), free_port()
    deployment.redis("--maxmemory", "100mb")
    api = deployment.api("--api-key-file", str(deployment.folder / "api-key"))
    secret = api.says(r"Your API key.*\s+(\w+)")[1]
    deployment.real_worker(tiny_model)
    config = (ROOT / "deploy/prometheus.yml").read_text().replace("5s", "1s")
    config = config.replace("api:8000", api.url.removeprefix("http://"))
    (deployment.folder / "prometheus.yml").write_text(config.replace("/tmp/key", "key"))
    [line] = compose("--profile", "monitoring")["services"]["prometheus"]["command"]
    here = re.sub(r"(?<=[ =])/(secrets/|tmp/|etc/prometheus/|(?=prometheus$))", "./", line)
    here = here.replace("$$", "$").replace("exec prometheus", f"exec {program}")
    server = deployment.run(
        "sh", "-c", f"{here} --web.listen-address=127.0.0.1:{port}", cwd=deployment.folder
    )
    until_listening(server, port)
    http = deployment.client(api, headers={"Authorization": f"Bearer {secret}"}).until_ready()
    http.run("a", max_tokens=3)
    http.get("/v1/jobs/none")

    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    [source] = yaml.safe_load((ROOT / "deploy/grafana/datasource.yml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in dashboard["panels"]} == {source["uid"]}
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for page in ("operate/monitoring", "internals/scaling"):
        blocks = re.findall(r"```promql\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
        lines = [line for block in blocks for line in block.splitlines() if line[:1] not in "#"]
        # So that an alert which does not fire still has a value.
        queries += [re.sub(r" (>|==) (?!bool)", r" \1 bool ", line) for line in lines]

    with Http(f"http://127.0.0.1:{port}") as prometheus:
        wait_for(lambda: prometheus.get("/-/ready").status_code == 200)
        for query in queries:
            asked = {"query": query.replace("$__rate_interval", "1m")}

            def found(asked=asked):
                answer = prometheus.get("/api/v1/query", params=asked).json()
                assert answer["status"] == "success", answer
                return answer["data"]["result"]

            wait_for(found, what=query)
