"""Have real coding agents edit a file, and kill the worker or the API while each waits for a turn.

    python -m benchmarks.agents.coding [--agents NAME ...] [--kill worker api]

The model is the tests' scripted worker, which says what its chat template tells it to: a call that
reads the file, a call that edits it, and an answer. The process is killed during the second.
"""

import argparse
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.agents.coding.agents import AGENTS, CONTEXT, FIXED, TYPO, Agent, Call, install
from benchmarks.rig import ROOT, Process, Rig, wait_for
from tokenspool import Client, Job

TASK = "Fix the typo in greeting.txt."
READING, EDITING, ANSWER = "I will read it.", "A letter is missing.", "The typo is fixed."
TOKENS_BEFORE_KILL = 40
MAX_SECONDS = 180
TEMPLATE = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}<|im_start|>{{ message.role }}: {{ message.content }}
{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
{% endfor %}<|im_end|>{% endfor %}
{% set step = messages | selectattr("role", "eq", "tool") | list | length %}
[pace:{{ 0.02 if step == 1 else 0 }}]
[say:{{ (STEPS[[step, 2] | min] if tools else "A typo") | tojson }}]"""


def template_for(agent: Agent) -> str:
    def turn(text: str, call: Call) -> str:
        written = json.dumps({"name": call[0], "arguments": call[1]})
        return f"{text}\n<tool_call>\n{written}\n</tool_call>"

    steps = [turn(READING, agent.read), turn(EDITING, agent.edit), ANSWER]
    return TEMPLATE.replace("STEPS", json.dumps(steps))


def start(agent: Agent, programs: Path, home: Path, proxy: str) -> "subprocess.Popen[bytes]":
    """Start an agent with none of the user's keys or settings. `proxy` answers nothing."""
    for name, text in agent.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(home), "DO_NOT_TRACK": "1"}
    env["TOKENSPOOL_API_KEY"] = "unused"
    env |= {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": "127.0.0.1"}
    with (home / "output").open("wb") as output:
        return subprocess.Popen(
            [*agent.command, TASK],
            cwd=home / "project",
            env=env | agent.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def edits(client: Client) -> list[Job]:
    jobs = (client.get(each.id) for each in client.list())
    return [job for job in jobs if job.text.startswith(EDITING)]


def kill_in_mid_turn(victim: Process, client: Client, agent: "subprocess.Popen[bytes]") -> int:
    """Kill a process during the edit's job, start it again, and return that job's tokens so far."""

    def progress() -> int:
        if agent.poll() is not None:
            raise TimeoutError("it ended before the edit")
        running = [client.get(each.id) for each in client.list("running")]
        tokens = max((job.last_event_id for job in running if EDITING in job.text), default=0)
        return tokens * (tokens >= TOKENS_BEFORE_KILL)

    tokens = wait_for(progress, MAX_SECONDS, "the edit")
    victim.kill()
    victim.start()
    return tokens


def run(name: str, killed: str, programs: Path, home: Path) -> bool:
    """Run one agent against a server of its own. Print how it went, and tell whether it passed."""
    (file := home / "project/greeting.txt").parent.mkdir()
    file.write_text(f"{TYPO}\n")
    with Rig() as rig, socket.create_server(("127.0.0.1", 0)) as proxy:
        rig.redis()
        api = rig.api()
        agent = AGENTS[name](api.url, file)
        (template := rig.folder / "template").write_text(template_for(agent))
        program = (sys.executable, "-m", "tests.scripted_worker")
        worker = rig.worker("--template", str(template), "--context", str(CONTEXT), program=program)
        worker.says(r"Worker \S+ serves")
        process = start(agent, programs, home, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with Client(api.url) as client:
            try:
                tokens = kill_in_mid_turn(worker if killed == "worker" else api, client, process)
                process.wait(MAX_SECONDS)
            except (TimeoutError, subprocess.TimeoutExpired) as error:
                print(f"{name}, {killed} killed: FAILED: {error}\n{(home / 'output').read_text()}")
                return False
            finally:
                process.kill()
                process.wait()
            jobs, output = edits(client), (home / "output").read_text()
        checks = {
            "the file is edited": file.read_text() == f"{FIXED}\n",
            "the agent answers": process.returncode == 0 and ANSWER in output,
            "the turn is one job": len(jobs) == 1,
            "a worker takes over": killed != "worker" or jobs[0].attempts == 2,
            "no other host is asked": not select.select([proxy], [], [], 0)[0],
        }
    if failed := [what for what, holds in checks.items() if not holds]:
        print(f"{name}, {killed} killed: FAILED that {' and '.join(failed)}.\n{output}")
    else:
        place = f"token {tokens} of {jobs[0].usage.completion_tokens}"
        print(f"{name:<12} {killed:<6} killed at {place}: same job, file edited, exit 0")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--kill", nargs="+", choices=("worker", "api"), default=["worker", "api"])
    parser.add_argument("--folder", type=Path, default=ROOT / ".tools/coding-agents")
    arguments = parser.parse_args()
    programs, passed = install(arguments.folder.resolve()), []
    for name in arguments.agents:
        for killed in arguments.kill:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
                passed.append(run(name, killed, programs, Path(home).resolve()))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
