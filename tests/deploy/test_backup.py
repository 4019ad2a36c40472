import re
import subprocess

from benchmarks.rig import ROOT
from tests.deployment import text_of
from tests.scripted_worker import undisturbed


def test_a_backup_restored_as_the_manual_says_finishes_the_job_that_was_running(deployment):
    http, server = deployment.simple(), deployment.server
    prompt = "[pace:0.05]"
    job_id = http.submit(prompt, max_tokens=20)
    http.until_tokens(job_id, 3)
    server.client.save()
    backup = (server.folder / "dump.rdb").read_bytes()
    later = http.run("a", max_tokens=1)["id"]
    http.delete(f"/v1/jobs/{job_id}")
    for process in (deployment.first_worker, server):
        process.terminate()

    restore = re.search(
        r"sh -c '(.*?)' <", (ROOT / "docs/operate/deploy.md").read_text(), re.DOTALL
    )[1]
    assert "cd /data &&" in restore
    here = restore.replace("cd /data &&", "")
    subprocess.run(here, shell=True, input=backup, cwd=server.folder, check=True)
    for process in (server, deployment.first_worker):
        process.start()
    assert text_of(http.until_ready().events(job_id)) == undisturbed(prompt, 20)
    assert http.get(f"/v1/jobs/{later}").status_code == 404
