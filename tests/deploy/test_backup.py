import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.postgres import Postgres
from benchmarks.rig import ROOT, wait_for
from tests.deployment import text_of
from tests.programs import needed
from tests.scripted_worker import undisturbed

# It runs a service's commands on this host.
DOCKER = """set -e
docker() {
  verb=$2; shift 2
  case $verb in
    cp) cp "${1#*:}" "$2" ;;
    exec|run) while [ "${1#-}" != "$1" ]; do shift; done; shift; "$@" ;;
  esac
}
"""


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_a_backup_restored_as_the_manual_says_has_archived_jobs_and_finishes_running_ones(
    deployment, tmp_path, kind
):
    section = (ROOT / "docs/operate/archive.md").read_text().partition("## Backup")[2]
    backup, restore, others = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    url, programs = f"sqlite:///{tmp_path}/archive/archive.db", [Path(sys.executable).parent]
    if kind == "postgresql":
        postgres = Postgres(deployment)
        url, programs = postgres.url, [postgres.programs]
        backup, restore = (
            re.split("docker compose [^\n]*api", own)[0] + other
            for own, other in zip((backup, restore), others.splitlines(), strict=True)
        )
    http = deployment.simple("--database-url", url, "--archive-after", "0")
    server = deployment.server

    def run(commands):
        here = re.sub(r"(?<=[ ':])/archive/", f"{tmp_path}/archive/", commands)
        here = here.replace("/data", str(server.folder))
        here = here.replace("redis-cli", f"{needed('redis-cli')} -s {server.folder}/sock")
        path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
        env = {"PATH": path, "TOKENSPOOL_DATABASE_URL": url}
        subprocess.run(DOCKER + here, shell=True, cwd=tmp_path, env=env, check=True)

    archived, prompt = http.run("needle", max_tokens=3), "[pace:0.1]"
    wait_for(lambda: not server.client.exists(f"tokenspool:job:{archived['id']}"))
    running = http.submit(prompt, max_tokens=12)
    http.until_tokens(running, 1)
    run(backup)
    later = http.run("a", max_tokens=1)["id"]
    for each in (running, archived["id"]):
        http.delete(f"/v1/jobs/{each}").raise_for_status()
    processes = (server, deployment.first_api, deployment.first_worker)
    for process in reversed(processes):
        process.terminate()

    run(restore)
    for process in processes:
        process.start()
    assert text_of(http.until_ready().events(running)) == undisturbed(prompt, 12)
    assert http.get("/v1/jobs?search=needle").json()["data"] == [archived]
    assert http.get(f"/v1/jobs/{later}").status_code == 404
