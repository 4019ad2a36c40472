"""Compare the answers with Ollama's own, and run Ollama's clients against a real server.

python -m benchmarks.ollama_api --gguf FILE [--ollama PROGRAM] [--parts NAME ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from benchmarks.agents.clients import install
from benchmarks.ollama_api.command import check_command
from benchmarks.ollama_api.compare import compare
from benchmarks.rig import ROOT, TOKENSPOOL, Rig, free_port, wait_for

HERE = Path(__file__).parent
PARTS = ("compare", "javascript", "langchain", "command")
MODEL, EMBEDDER = "chat", "embedder"
MAX_SECONDS = 900


def environment(home: Path, url: str) -> dict[str, str]:
    """Give Ollama and its clients no setting of the user's, and no way to ollama.com."""
    where = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": url}
    return where | {"OLLAMA_NO_CLOUD": "1", "LANGSMITH_TRACING": "false"}


def until_listed(url: str, count: int) -> None:
    def is_there() -> bool:
        with suppress(httpx.TransportError):
            return len(httpx.get(f"{url}/api/tags", trust_env=False).json()["models"]) >= count
        return False

    wait_for(is_there, MAX_SECONDS, f"{count} models at {url}")


def start_ours(rig: Rig, gguf: Path, embedder: str) -> str:
    models = {MODEL: str(gguf), EMBEDDER: embedder}
    tables = (f'[[model]]\nname = "{k}"\nmodel = {json.dumps(v)}\n' for k, v in models.items())
    (config := rig.folder / "models.toml").write_text("".join(tables))
    where = ["--data-dir", str(rig.folder / "data"), "--port", str(port := free_port())]
    rig.run(
        *TOKENSPOOL, "up", *where, "--config", str(config), "--devices", "cpu", "--threads", "1"
    )
    until_listed(url := f"http://127.0.0.1:{port}", len(models))
    return url


def start_ollama(rig: Rig, program: str, gguf: Path) -> str:
    env = environment(rig.folder, url := f"http://127.0.0.1:{free_port()}")
    rig.run("env", "-i", *(f"{k}={v}" for k, v in env.items()), program, "serve")
    until_listed(url, 0)
    (file := rig.folder / "Modelfile").write_text(f"FROM {gguf}\n")
    subprocess.run([program, "create", MODEL, "-f", file], env=env, capture_output=True, check=True)
    return url


def run_script(command: list[str], folder: Path, url: str) -> bool:
    env = environment(folder, url)
    done = subprocess.run([*command, MODEL, EMBEDDER], cwd=folder, env=env, timeout=MAX_SECONDS)
    return not done.returncode


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", type=Path, required=True, help="of SmolLM2-135M-Instruct")
    parser.add_argument("--ollama", default="ollama", help="the program")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--pull", default="hf.co/HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--folder", type=Path, default=ROOT / ".tools/ollama", help="the clients'")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    gguf, folder, program = arguments.gguf.resolve(), arguments.folder.resolve(), arguments.ollama
    if {"compare", "command"} & {*arguments.parts} and not shutil.which(program):
        sys.exit(f"There is no program {program}. Install Ollama, which conda-forge has.")
    if {"javascript", "langchain"} & {*arguments.parts}:
        install(folder, HERE)
    python = [str(folder / "python/bin/python"), "-I", str(HERE / "with_langchain.py")]
    with Rig() as rig:
        url = start_ours(rig, gguf, arguments.embedder)
        env = environment(rig.folder, url)
        checks = {
            "compare": lambda: compare(url, start_ollama(rig, program, gguf), MODEL),
            "javascript": lambda: run_script(["node", "with_javascript.mjs"], folder, url),
            "langchain": lambda: run_script(python, folder, url),
            "command": lambda: check_command(program, env, MODEL, EMBEDDER, arguments.pull),
        }
        passed = {part: checks[part]() for part in arguments.parts}
    print(", ".join(f"{part} {'passed' if ok else 'failed'}" for part, ok in passed.items()))
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
