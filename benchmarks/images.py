"""Race `tokenspool up` against other programs on clients that each send one new image.

    python -m benchmarks.images --generate --clients 1 --size 64 48 --size 8000 6000
    python -m benchmarks.images --llama-server PATH --gguf MODEL.gguf --mmproj MMPROJ.gguf

generate() needs torchvision and num2words on the path. For llama-server, convert both files from
the same model, with llama.cpp's convert_hf_to_gguf.py. The servers take turns. Each then has a
stream of text running while it reads one more image.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.request import urlopen

import aiohttp
from PIL import Image, ImageDraw

from benchmarks.race import start_ours
from benchmarks.rig import Rig, free_port
from tokenspool.workers.hardware import count_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GOODS = ("Bread", "Milk", "Apples", "Coffee", "Rice", "Soap", "Tea", "Eggs")
HEADINGS = (
    "| Pixels | Server | Images a minute | Ours is | Prompt tokens | First token, s"
    " | Longest gap in a stream beside an image, ms |\n|---|---|--:|--:|--:|--:|--:|"
)

Generate = Callable[[Any, int], object]


class Reply(NamedTuple):
    prompt_tokens: int
    arrivals: list[float]  # of its pieces, in seconds from its request


def receipt(size: tuple[int, int], seed: int) -> list[dict[str, Any]]:
    """Draw a receipt that no cache has seen, and ask about it."""
    dice, picture = random.Random(seed), Image.new("RGB", size, "white")
    lines = [f"{name}  {dice.uniform(1, 20):.2f}" for name in dice.sample(GOODS, 5)]
    ImageDraw.Draw(picture).text((20, 20), "\n".join(lines), "black", font_size=min(size) // 10)
    picture.save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    question = {"type": "text", "text": "List what was bought, with the prices."}
    return [{"type": "image_url", "image_url": {"url": url}}, question]


async def ask(url: str, content: Any, tokens: int, arrivals: list[float] | None = None) -> Reply:
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], "temperature": 0}
    body |= {"max_tokens": tokens, "min_tokens": tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    asked_at, arrivals = time.perf_counter(), [] if arrivals is None else arrivals
    usage: dict[str, int] = {}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=1800)) as http,
        http.post(f"{url}/v1/chat/completions", json=body) as response,
    ):
        async for line in response.content:
            chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            if any(choice["delta"].get("content") for choice in chunk.get("choices", ())):
                arrivals.append(time.perf_counter() - asked_at)
            usage = chunk.get("usage") or usage
    if usage.get("completion_tokens") != tokens:
        raise RuntimeError(f"{url} answered {response.status}, with {usage} for {tokens} tokens")
    return Reply(usage["prompt_tokens"], arrivals)


async def crowd(url: str, contents: list[Any], tokens: int) -> list[Reply]:
    return await asyncio.gather(*(ask(url, content, tokens) for content in contents))


async def longest_gap(url: str, content: Any) -> float:
    """Return the longest wait of a stream of text, while another job's image is read."""
    arrivals: list[float] = []
    stream = asyncio.create_task(ask(url, "Count: 1, 2, 3, 4, 5, 6,", 4000, arrivals))
    while not arrivals and not stream.done():
        await asyncio.sleep(0.01)
    await ask(url, content, 1)
    await asyncio.sleep(0.2)
    if stream.done():
        raise RuntimeError(f"the stream from {url} ended too soon: {stream.exception()}")
    stream.cancel()
    return max(later - earlier for earlier, later in pairwise(arrivals))


def with_generate(name: str) -> Generate:
    """Answer with transformers' generate() in this process, one image at a time."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(count_cores())
    processor = AutoProcessor.from_pretrained(name)
    model: Any = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16)

    def decoded(part: Any) -> dict[str, Any]:
        return {"type": "image", "image": Image.open(urlopen(part["image_url"]["url"]))}

    def answer(content: Any, tokens: int) -> object:
        parts = [decoded(each) if "image_url" in each else each for each in content]
        chat = [{"role": "user", "content": parts}]
        inputs = processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        return model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens)

    return answer


def start_peer(rig: Rig, arguments: argparse.Namespace) -> str:
    port, slots = free_port(), max(2, arguments.clients)
    files = ("--model", arguments.gguf, "--mmproj", arguments.mmproj)
    sizes = ("--parallel", slots, "--ctx-size", 8192 * slots, "--threads", count_cores())
    server = rig.run(arguments.llama_server, *files, *map(str, sizes), "--port", str(port))
    server.says("listening on")
    return f"http://127.0.0.1:{port}"


def race(
    urls: dict[str, str], generate: Generate | None, contents: list[Any], tokens: int
) -> Iterator[tuple[str, float, str]]:
    """Yield each contender's seconds for all but the first image, and the rest of its row."""
    for name, url in urls.items():
        asyncio.run(ask(url, "Hello", 8))
        started = time.perf_counter()
        replies = asyncio.run(crowd(url, contents[1:], tokens))
        seconds = time.perf_counter() - started
        first = statistics.median(reply.arrivals[0] for reply in replies)
        gap = asyncio.run(longest_gap(url, contents[0]))
        yield name, seconds, f"{replies[0].prompt_tokens} | {first:.1f} | {1000 * gap:.0f}"
    if generate:
        generate([{"type": "text", "text": "Hello"}], 8)
        started = time.perf_counter()
        for content in contents[1:]:
            generate(content, tokens)
        yield "generate()", time.perf_counter() - started, "| |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("--llama-server", "--gguf", "--mmproj"):
        parser.add_argument(name)
    parser.add_argument("--generate", action="store_true", help="transformers' generate()")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="of each answer")
    parser.add_argument("--size", type=int, nargs=2, action="append", help="width and height")
    arguments = parser.parse_args()
    if arguments.llama_server and not (arguments.gguf and arguments.mmproj):
        parser.error("--llama-server needs --gguf and --mmproj")
    with Rig() as rig:
        options = ["--model", arguments.model, "--name", MODEL, "--speculate", "off"]
        urls = {"tokenspool": start_ours(rig, "tokenspool", options)}
        if arguments.llama_server:
            urls["llama-server"] = start_peer(rig, arguments)
        generate = with_generate(arguments.model) if arguments.generate else None
        print(HEADINGS)
        for width, height in arguments.size or [(1024, 768)]:
            contents = [receipt((width, height), seed) for seed in range(arguments.clients + 1)]
            ours = 0.0
            for name, seconds, rest in race(urls, generate, contents, arguments.tokens):
                ours, rate = ours or seconds, 60 * arguments.clients / seconds
                row = f"{width} by {height} | {name} | {rate:.1f} | {seconds / ours:.2f}x | {rest}"
                print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
