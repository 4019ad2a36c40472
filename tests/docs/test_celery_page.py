"""The three files of docs/use/celery.md, as they are printed, on servers of the test."""

import json
import re

import httpx
import pytest

from benchmarks.rig import ROOT, free_port
from tests.celery_apps import broker_url, run_python, run_worker
from tests.deployment import Deployment
from tests.programs import until_listening

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project(shared_deployment):
    with Deployment() as rig:
        page = (ROOT / "docs/use/celery.md").read_text()
        page = page.replace("redis://localhost", broker_url(rig.redis()))
        page = page.replace("http://127.0.0.1:8000", shared_deployment.http.url)
        for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
            (rig.folder / name).write_text(code)
        rig.celery = run_worker(rig, rig.folder)
        yield rig


@pytest.fixture(scope="module")
def site(project):
    port = free_port()
    command = ("-m", "flask", "-A", "site_app", "run", "--port", str(port))
    until_listening(server := run_python(project, project.folder, *command), port)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
        client.server, client.port = server, port
        yield client


def events_in(lines):
    return (json.loads(line[5:]) for line in lines if line.startswith("data:"))


def test_the_flows_run(project):
    flows = run_python(project, project.folder, "flows.py")
    assert flows.popen.wait(120) == 0
    assert re.fullmatch(r"( \w+){30}\n30\n( \w+){30}\n", flows.output)


def test_the_view_resumes_a_stream_after_the_site_is_killed(project, site, http):
    page = site.post("/answers", data={"question": "[pace:0.01]Why?"}).headers["Location"]
    assert "EventSource" in site.get(page).text
    with site.stream("GET", f"{page}/events") as response:
        lines = response.iter_lines()
        before = [next(events_in(lines)) for _ in range(5)]
        site.server.kill()
    site.server.start()
    until_listening(site.server, site.port)

    def resume(last):
        return site.get(f"{page}/events", headers={"Last-Event-ID": str(last)})

    rest = resume(5).text
    assert rest.startswith("retry: 1000\n\nid: 6\nevent: token\n")
    assert before + list(events_in(rest.splitlines())) == http.events(page.rpartition("/")[2])
    assert [resume(last).status_code for last in (201, 202, -1)] == [204, 400, 400]
    project.celery.says(r"tasks.count_words\S+ succeeded in \S+: 200")


def test_the_view_tells_of_a_failed_job_and_of_an_unknown_one(site, http):
    body = site.get(f"/answers/{http.submit('[fail:1]')}/events").text
    assert list(events_in(body.splitlines()))[-1]["status"] == "failed"
    assert site.get("/answers/job_0/events").status_code == 404
