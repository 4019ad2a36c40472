import json
import os
import shutil
import subprocess

import pytest

from benchmarks.rig import ROOT
from tests.programs import needed


@pytest.fixture
def compose(tmp_path):
    """It resolves the compose files as `docker compose config` does. No engine is needed."""
    program = needed("docker-compose")
    # In a copy, so that a .env in the checkout has no say.
    project = tmp_path / "project"
    shutil.copytree(ROOT / "deploy", project / "deploy")
    for file in [*ROOT.glob("docker-compose*.yml"), ROOT / "Dockerfile"]:
        shutil.copy(file, project)

    def resolve(*options, **dot_env):
        (project / ".env").unlink(missing_ok=True)
        if dot_env:
            (project / ".env").write_text("".join(f"{k}={v}\n" for k, v in dot_env.items()))
        done = subprocess.run(
            [program, "-f", "docker-compose.yml", *options, "config", "--format", "json"],
            cwd=project,
            env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    return resolve
