"""The jobs that a sweep sends: the user's prompts, or made ones."""

import argparse
import random
from collections.abc import Iterator
from itertools import count, cycle
from typing import Any

from tokenspool.commands.client.console import tell
from tokenspool.commands.client.decoding import snapshot
from tokenspool.errors import StartError
from tokenspool.tables.reader import open_source
from tokenspool.tables.shape import Hints
from tokenspool.tables.template import Template

# Common enough to be one token each for most models.
TEXT = "the a of to in day house water light road small old green people work city night long"


def job_bodies(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield job bodies without end, the same each time, so that all trials get the same work."""
    fixed = {"max_tokens": arguments.max_tokens, "ignore_eos": True}
    prompts = (
        cycle(_read_prompts(arguments))
        if arguments.prompts
        else _synthetic_prompts(arguments.prompt_words)
    )
    return (prompt | fixed | {"seed": seed} for seed, prompt in enumerate(prompts))


def _synthetic_prompts(words: int) -> Iterator[dict[str, Any]]:
    for seed in count():
        yield {"prompt": " ".join(random.Random(seed).choices(TEXT.split(), k=words))}


def _read_prompts(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    with snapshot(arguments.prompts) as file:
        source = open_source(file, arguments.prompts, Template(arguments.column), Hints(), tell)
        bodies = [row.body or {"prompt": row.prompt} for row in source.rows()]
    prompts = [{k: body[k] for k in ("prompt", "messages") if body.get(k)} for body in bodies]
    if not any(prompts):
        raise StartError(f"{arguments.prompts} has no prompts")
    return [prompt for prompt in prompts if prompt]
