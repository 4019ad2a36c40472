"""`tokenspool up`."""

import argparse
import json
import logging
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenspool.commands.server.processes import catch_stop_signals
from tokenspool.commands.server.up.config import ModelList
from tokenspool.commands.server.up.fork_server import ForkServer, fork_servers
from tokenspool.commands.server.up.settings import (
    OnDemandSettings,
    ShareSettings,
    UpSettings,
    default_api_processes,
)
from tokenspool.errors import StartError
from tokenspool.options import add_options, from_arguments
from tokenspool.tasks.config.logs import configure_logging
from tokenspool.tasks.config.settings import ApiSettings, WorkerSettings
from tokenspool.tasks.errors import RedisAwayError
from tokenspool.tasks.sharing.address import Place

if TYPE_CHECKING:
    from tokenspool.tasks.models.registry import Registry

log = logging.getLogger(__name__)

QUESTION = "Why is the sky blue?"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(
        parser,
        UpSettings,
        ShareSettings,
        OnDemandSettings,
        WorkerSettings,
        ApiSettings,
        without=["grace"],
    )
    parser.epilog = (
        "examples:\n"
        "  tokenspool up\n"
        "  tokenspool up --model Qwen/Qwen3-8B --devices 0:32,1:8\n"
        "  tokenspool up --engine vllm --model Qwen/Qwen3-32B-FP8 --devices 0+1\n"
        "  tokenspool up --config models.toml\n"
        "  tokenspool up --share 192.168.1.5:7000\n"
        "  tokenspool up --redis-url redis://:PASSWORD@redis.internal:6379"
    )


def run(arguments: argparse.Namespace) -> int:
    api = from_arguments(ApiSettings, arguments)
    configure_logging("up", api.log_level, api.log_format)
    own, worker = from_arguments(UpSettings, arguments), from_arguments(WorkerSettings, arguments)
    if own.redis_memory and api.redis_url:
        raise StartError("--redis-memory is for `up`'s own Redis; with --redis-url, set maxmemory")
    api = replace(api, api_processes=api.api_processes or default_api_processes())
    models = ModelList.of(worker, own, from_arguments(OnDemandSettings, arguments))
    with fork_servers([each.settings for each in models.plans]) as servers:
        _serve(api, models, servers, own.redis_memory, arguments.share)
    return 0


def _serve(
    api: ApiSettings,
    models: ModelList,
    servers: dict[bool, ForkServer],
    redis_memory: int | None,
    share: Place | None,
) -> None:
    # Imported here, so that neither --help nor the workers' imports wait for it.
    from tokenspool.commands.server.sharing import invitation
    from tokenspool.commands.server.up.engine import check_engine
    from tokenspool.commands.server.up.supervisor import Supervisor
    from tokenspool.tasks.sharing.machines import Machines

    checked = [each._replace(settings=check_engine(each.settings)) for each in models.plans]
    models, should_stop = replace(models, plans=checked), catch_stop_signals()
    is_new = not (machines := Machines(models.data_dir)).is_shared
    with Supervisor(api, models, servers, redis_memory=redis_memory, share=share) as supervisor:
        default = next((p.settings.served_name for p in models.plans if p.is_default), None)
        # On a Redis that others share, the default may be that of another `up`'s config.
        if default or not api.redis_url:
            supervisor.registry.configure_default(default)
        if supervisor.wait_until_ready(should_stop):
            names, tasks = supervisor.models.served_names, _tasks(supervisor.registry)
            print(_welcome(supervisor.url, names, tasks, supervisor.needs_key), flush=True)
            if share:
                print(invitation(machines, is_new), flush=True)
            supervisor.run_until(should_stop)
        log.info("Stopping")


def _tasks(registry: "Registry") -> dict[str, str]:
    with suppress(RedisAwayError):
        return {name: listing.task for name, listing in registry.catalog().models.items()}
    return {}


def _welcome(url: str, names: list[str], tasks: dict[str, str], needs_key: bool) -> str:
    first = min(names, key=lambda name: tasks.get(name, "generate") != "generate")
    request: dict[str, object] = {"model": first} if len(names) > 1 else {}
    if tasks.get(first) == "rerank":
        path = "/v1/rerank"
        request |= {"query": "Where is Oslo?", "documents": ["It snows.", "Oslo is in Norway."]}
    elif tasks.get(first) == "embed":
        path, request["input"] = "/v1/embeddings", QUESTION
    else:
        path, request["messages"] = "/v1/jobs?format=text", [{"role": "user", "content": QUESTION}]
        request |= {"temperature": 0.2, "max_tokens": 200, "stream": True}
    body = json.dumps(request)
    header = ' -H "Authorization: Bearer $TOKENSPOOL_API_KEY"' if needs_key else ""
    curl = f"curl -N '{url}{path}'{header} -d {shlex.quote(body)}"
    invitation = "With a key in TOKENSPOOL_API_KEY, try it" if needs_key else "Try it"
    subject = f"{names[0]} is" if len(names) == 1 else f"Each of {', '.join(names)} is"
    return f"\n{subject} ready at {url}. {invitation}:\n\n  {curl}\n"
