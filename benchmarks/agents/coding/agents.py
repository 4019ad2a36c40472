"""The coding agents: installing them, their set-up, and the calls with which each edits a file."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

PACKAGES = ("@openai/codex@0.177.4", "opencode-ai@1.19.5", "@anthropic-ai/claude-code@2.1.358")
MODEL, CONTEXT = "scripted", 200_000
TYPO, FIXED = "Helo", "Hello"

Call = tuple[str, dict[str, Any]]


class Agent(NamedTuple):
    command: list[str]  # The task follows it.
    env: dict[str, str]
    files: dict[str, str]  # in its home
    read: Call
    edit: Call


def codex(url: str, file: Path) -> Agent:
    config = f"""
        model = "{MODEL}"
        model_provider = "tokenspool"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features = {{ plugins = false, apps = false }}
        [model_providers.tokenspool]
        name = "tokenspool"
        base_url = "{url}/v1"
        env_key = "TOKENSPOOL_API_KEY"
    """
    patch = f"*** Begin Patch\n*** Update File: {file.name}\n@@\n-{TYPO}\n+{FIXED}\n*** End Patch"
    return Agent(
        ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"],
        {},
        {".codex/config.toml": config},
        ("exec_command", {"cmd": f"cat {file.name}"}),
        ("exec_command", {"cmd": f"apply_patch <<'EOF'\n{patch}\nEOF"}),
    )


def opencode(url: str, file: Path) -> Agent:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": "{env:TOKENSPOOL_API_KEY}"},
        "models": {MODEL: {"limit": {"context": CONTEXT, "output": 32_000}}},
    }
    config = {"model": f"tokenspool/{MODEL}", "provider": {"tokenspool": provider}}
    off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
    return Agent(
        ["opencode", "run"],
        {f"OPENCODE_DISABLE_{each}": "1" for each in off} | {"npm_config_offline": "true"},
        {".config/opencode/opencode.json": json.dumps(config)},
        ("read", {"filePath": str(file)}),
        ("edit", {"filePath": str(file), "oldString": TYPO, "newString": FIXED}),
    )


def claude_code(url: str, file: Path) -> Agent:
    env = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "unused",
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return Agent(
        ["claude", "--permission-mode", "acceptEdits", "--print"],
        env,
        {},
        ("Read", {"file_path": str(file)}),
        ("Edit", {"file_path": str(file), "old_string": TYPO, "new_string": FIXED}),
    )


AGENTS: dict[str, Callable[[str, Path], Agent]] = {
    "codex": codex,
    "opencode": opencode,
    "claude-code": claude_code,
}


def install(folder: Path) -> Path:
    """Install the pinned agents, unless the folder has them. Return the folder of the programs."""
    done, pins = folder / "installed", " ".join(PACKAGES)
    if not (done.exists() and done.read_text() == pins):
        if not shutil.which("npm"):
            sys.exit("The agents need Node.js 20 or later, with npm.")
        folder.mkdir(parents=True, exist_ok=True)
        quiet = ("--no-audit", "--no-fund", "--no-update-notifier")
        command = ["npm", "install", "--prefix", str(folder), *quiet, *PACKAGES]
        subprocess.run(command, stdout=sys.stderr, check=True)
        done.write_text(pins)
    return folder / "node_modules/.bin"
