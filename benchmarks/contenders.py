"""What can run a workload: a server over HTTP, transformers' generate(), or the bare engine."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import aiohttp

from benchmarks.workloads import Answer, Workload
from tokenspool.tasks.config.settings import WorkerSettings
from tokenspool.tasks.jobs.spec import JobSpec
from tokenspool.workers.engine.results import Failure

Sampling = dict[str, float]
Contender = Callable[[Workload, list[str], Sampling], list[Answer]]


def over_http(url: str, model: str, keep_alive: bool = True) -> Contender:
    async def ask(http: aiohttp.ClientSession, body: dict[str, Any]) -> Answer:
        asked_at, arrivals, tokens = time.perf_counter(), [], 0
        async with http.post(f"{url}/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
                if any(choice["delta"].get("content") for choice in chunk.get("choices", ())):
                    arrivals.append(time.perf_counter() - asked_at)
                if chunk.get("usage"):
                    tokens = chunk["usage"]["completion_tokens"]
        if body.get("min_tokens", body["ignore_eos"]) and tokens != body["max_tokens"]:
            raise RuntimeError(f"{url} made {tokens} tokens instead of {body['max_tokens']}")
        return Answer(tokens, arrivals)

    async def run(work: Workload, prompts: list[str], sampling: Sampling) -> list[Answer]:
        common = {"model": model, "max_tokens": work.output_tokens, "ignore_eos": not work.corpus}
        common |= {"stream": True, "stream_options": {"include_usage": True}, **sampling}
        left = iter(prompts)

        async def client() -> list[Answer]:
            return [await ask(http, common | {"messages": _chat(prompt)}) for prompt in left]

        connector = aiohttp.TCPConnector(force_close=not keep_alive)
        timeout = aiohttp.ClientTimeout(total=1800)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            answers = await asyncio.gather(*(client() for _ in range(work.clients)))
        return [answer for each in answers for answer in each]

    return lambda work, prompts, sampling: asyncio.run(run(work, prompts, sampling))


class _Clock:
    """A streamer for generate(). It is given the prompt first, and then each step's tokens."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def with_generate(name: str) -> Contender:
    """Run workloads through transformers' generate(), with all clients in one batch."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tokenspool.workers.hardware import count_cores

    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def run(work: Workload, prompts: list[str], sampling: Sampling) -> list[Answer]:
        torch.set_num_threads(count_cores())
        how: dict[str, Any] = {"do_sample": True, **sampling} if sampling["temperature"] else {}
        if work.corpus:
            raise ValueError("generate() runs only fixed lengths; leave it out by --only")
        how |= dict.fromkeys(("min_new_tokens", "max_new_tokens"), work.output_tokens)
        answers = []
        for start in range(0, len(prompts), work.clients):
            chats, clock = [_chat(p) for p in prompts[start : start + work.clients]], _Clock()
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            made = (
                model.generate(**inputs, streamer=clock, **how).shape[1]
                - inputs["input_ids"].shape[1]
            )
            answers += [Answer(made, [t - clock.times[0] for t in clock.times[2:]])] * len(chats)
        return answers

    return run


def with_engine(name: str, kernels: str, speculate: str = "lookup") -> Contender:
    """Run workloads on a worker's engine, with no Redis, Celery or HTTP around it."""
    from benchmarks.prompt_tokens import prompt_encoder
    from tokenspool.workers.checkpoints.files import find_model
    from tokenspool.workers.engine.source import BuiltinSource

    files = find_model(name)
    encode = prompt_encoder(files)
    settings = WorkerSettings(model=name, kernels=kernels, speculate=speculate)
    source = BuiltinSource(files, settings)

    def run(work: Workload, prompts: list[str], sampling: Any) -> list[Answer]:
        source.enter_thread()
        left = deque(map(encode, prompts))
        times: dict[Any, list[float]] = {}
        running = 0
        while left or running:
            while left and running < work.clients:
                prompt, is_fixed = left.popleft(), not work.corpus
                spec = JobSpec(prompt, work.output_tokens, ignore_eos=is_fixed, **sampling)
                times[key := len(times)] = [time.perf_counter()]
                source.add(source.prepare(key, spec, [], 0))
                running += 1
            for result in source.step():
                if isinstance(result, Failure):
                    raise RuntimeError(result.message)
                times[result.key].append(time.perf_counter())
                running -= bool(result.finish_reason)
        return [Answer(len(each) - 1, [t - each[0] for t in each[1:]]) for each in times.values()]

    return run


def _chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]
