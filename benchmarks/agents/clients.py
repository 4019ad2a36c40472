"""The clients: installing them into a folder of their own, and running one's loop."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
NAMES = ("openai-agents", "pydantic-ai", "@ai-sdk/openai", "anthropic")
PINS = ("requirements.txt", "package.json")
MAX_SECONDS = 900
# With these, the clients send no traces and look for no updates.
QUIET = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class Task(NamedTuple):
    model: str
    question: str
    weather: str  # what the tool returns


class Outcome(NamedTuple):
    cities: list[str]
    answer: str
    error: str = ""


def install(folder: Path, source: Path = HERE) -> None:
    """Install the clients that `source` pins, with its scripts, unless the folder has them."""
    folder.mkdir(parents=True, exist_ok=True)
    for script in source.glob("*.mjs"):
        shutil.copy(script, folder)
    pins, done = "".join((source / name).read_text() for name in PINS), folder / "installed"
    if done.exists() and done.read_text() == pins:
        return
    if not shutil.which("npm"):
        sys.exit("The JavaScript client needs Node.js 20 or later, with npm.")
    print(f"Installing the clients into {folder}", file=sys.stderr)
    for name in PINS:
        shutil.copy(source / name, folder)
    pip = [str(folder / "python/bin/pip"), "install", "-q", "--disable-pip-version-check"]
    for command in (
        [sys.executable, "-m", "venv", "python"],
        [*pip, "--no-compile", "-r", "requirements.txt"],
        ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"],
    ):
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    done.write_text(pins)


def run_loop(folder: Path, name: str, url: str, task: Task) -> Outcome:
    """Run a client with no key, proxy or setting of the user's, so it knows only this server."""
    python = [str(folder / "python/bin/python"), "-I", str(HERE / "loops.py"), name]
    program = ["node", "loop.mjs"] if name == "@ai-sdk/openai" else python
    env = QUIET | {"PATH": os.environ["PATH"], "HOME": str(folder)}
    env |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused"}
    env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "unused"}
    done = subprocess.run(
        [*program, *task], cwd=folder, env=env, capture_output=True, text=True, timeout=MAX_SECONDS
    )
    if done.returncode:
        return Outcome([], "", done.stderr[-3000:] or f"It exited with {done.returncode}.")
    return Outcome(**json.loads(done.stdout.splitlines()[-1]))
