import subprocess
import sys

from benchmarks.rig import ROOT


def test_the_images_get_the_packages_for_tracing_but_not_torch():
    printed = subprocess.check_output([sys.executable, "scripts/api_requirements.py"], cwd=ROOT)
    names = {line.split(">")[0] for line in printed.decode().splitlines()}
    assert {"flask", "opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http"} <= names
    assert "torch" not in names
