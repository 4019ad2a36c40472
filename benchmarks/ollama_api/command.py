"""Using this server through Ollama's own command."""

import json
import subprocess

from benchmarks.rig import wait_for

QUESTION = "What is the capital of France? Answer in one word."


def check_command(program: str, env: dict[str, str], model: str, embedder: str, pull: str) -> bool:
    def ollama(*arguments: str, status: int = 0) -> str:
        done = subprocess.run(
            [program, *arguments], env=env, input="", capture_output=True, text=True, timeout=900
        )
        assert done.returncode == status, f"ollama {' '.join(arguments)}: {done.stderr[-500:]}"
        return done.stderr if status else done.stdout

    def shown(*arguments: str) -> str:
        output = ollama(*arguments)
        print(f"$ ollama {' '.join(arguments)}\n{output.rstrip()[:700]}", flush=True)
        return output

    try:
        assert "context length" in shown("show", model)
        assert shown("run", model, QUESTION).strip()
        assert isinstance(json.loads(ollama("run", embedder, "A fjord"))[0], float)
        assert "Pull hf.co/OWNER/REPO" in ollama("run", "llama3.2", "a", status=1)
        shown("pull", pull)
        assert pull in shown("list")
        assert shown("run", pull, "--keepalive", "10m", QUESTION).strip()
        wait_for(lambda: "minutes from now" in ollama("ps", pull), what="keep_alive to show")
        shown("ps")
        shown("stop", pull)
        wait_for(lambda: pull not in ollama("ps"), what="the model to stop")
        assert shown("run", pull, QUESTION).strip()
        shown("rm", pull)
        assert pull not in ollama("list")
    except (AssertionError, TimeoutError) as error:
        print(f"Failed: {error!r}")
        return False
    return True
