"""The examples in the pages on the client, batches and webhooks, against a server of the test."""

import csv
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.rig import ROOT, clean_environment
from tests.deployment import Deployment
from tests.receiver import SECRET

SHOWN_URL = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def url(redis_program):
    with Deployment() as deployment:
        yield deployment.simple("--webhook-secret", SECRET, "--webhook-allow", "127.0.0.1").url


@pytest.mark.parametrize(
    ("page", "language", "printed"),
    [
        ("client", "python", r"\A( \w+){40}\Z"),
        ("client", "sh", r"\A( \w+){80}\Z"),
        ("batches", "sh", r'2,I cannot log in.,"( \w+){40}","completed"'),
        ("batches", "python", r'"custom_id":"first".*"content":" ?\w+( \w+){19}"'),
        ("webhooks", "python", r"\Ajob.completed ( \w+){20}\n\Z"),
    ],
    ids=lambda value: value if value.isalpha() else "",
)
def test_the_example_runs_as_it_is_printed(url, tmp_path, page, language, printed):
    output = output_of(example_in(page, language), language, url, tmp_path)
    assert re.search(printed, output), output


@pytest.mark.slow
def test_the_schema_example_fills_its_columns_for_the_sample(tiny_http, tmp_path):
    tickets, _, _ = example_in("batches", "sh").partition("tokenspool batch")
    output = output_of(tickets + example_in("batches", "bash"), "bash", tiny_http.url, tmp_path)
    sampled, other = csv.DictReader(io.StringIO(output))
    assert (sampled["status"], other["status"]) == ("completed", "pending")
    assert sampled["device"] in ("printer", "laptop", "account")
    assert sampled["urgent"] in ("true", "false")


def example_in(page, language):
    text = (ROOT / "docs/use" / f"{page}.md").read_text()
    [example] = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
    assert SHOWN_URL in example
    return example


def output_of(example, language, url, folder):
    program = [sys.executable, "-c"] if language == "python" else ["sh", "-ec"]
    environment = clean_environment() | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TOKENSPOOL_WEBHOOK_SECRET": SECRET,
    }
    command = [*program, example.replace(SHOWN_URL, url)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=120)
