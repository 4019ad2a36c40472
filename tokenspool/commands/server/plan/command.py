"""The options of `tokenspool plan`, and running it."""

import argparse
import json

from tokenspool.commands.server.plan.arrangements import (
    DEFAULT_CONTEXT,
    Demand,
    arrange,
    usual_context,
)
from tokenspool.commands.server.plan.report import as_json, as_text
from tokenspool.errors import StartError
from tokenspool.options import number, size, whole
from tokenspool.tasks.config.settings import QUANTIZATIONS
from tokenspool.workers.engine.memory.budget import DEFAULT_MEMORY_FRACTION


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a hub name, a folder, FILE.gguf or REPO:Q4_K_M"
    )
    parser.add_argument("--revision", help="the hub's branch, tag or commit (default: main)")
    parser.add_argument(
        "--memory",
        type=size(10**6),
        metavar="SIZE",
        help="the device's memory, such as 16GB or 80GiB (default: this machine's)",
    )
    parser.add_argument(
        "--context",
        type=whole(2, 10**8),
        metavar="TOKENS",
        help=f"a job's length with its prompt (default: the model's, up to {DEFAULT_CONTEXT})",
    )
    parser.add_argument(
        "--dtype",
        default="auto",
        choices=("auto", "bfloat16", "float16", "float32"),
        help="the weights' type (default: auto)",
    )
    parser.add_argument("--draft-model", metavar="M", help="a draft model to count in")
    parser.add_argument("--quantize", choices=QUANTIZATIONS, help="as for a worker")
    parser.add_argument(
        "--for",
        dest="kind",
        choices=("gpu", "cpu"),
        help="the kind of device to plan for (default: a GPU, if there is one and it would do)",
    )
    parser.add_argument(
        "--memory-fraction",
        type=number(0.001, 1),
        default=DEFAULT_MEMORY_FRACTION,
        metavar="SHARE",
        help=f"the share of the memory to use (default: {DEFAULT_MEMORY_FRACTION})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    # It imports torch, which `--help` should not wait for.
    from tokenspool.commands.server.plan import footprint

    asked = arguments.kind == "gpu" if arguments.kind else None
    model = footprint.of_model(
        arguments.model, arguments.revision, arguments.dtype, asked, arguments.quantize
    )
    context = arguments.context or usual_context(model)
    if context > model.context_length:
        most = f"{arguments.model} takes {model.context_length:,} at most"
        raise StartError(f"--context is {context:,}, but {most}")
    on_gpu = bool(asked) or model.quantization == "fp8"
    if not arguments.kind and not model.quantization:
        on_gpu = footprint.has_gpu()
    if arguments.draft_model:
        draft = footprint.of_model(
            arguments.draft_model, None, arguments.dtype, on_gpu, arguments.quantize
        )
        model = model.with_draft(draft)
    request = Demand(
        name=arguments.model,
        revision=arguments.revision,
        dtype=arguments.dtype,
        on_gpu=on_gpu,
        memory=arguments.memory or footprint.memory_here(on_gpu),
        memory_fraction=arguments.memory_fraction,
        context=context,
        draft_model=arguments.draft_model,
        quantize=arguments.quantize,
    )
    plan = arrange(model, request)
    print(json.dumps(as_json(plan), indent=2) if arguments.json else as_text(plan))
    return 0
