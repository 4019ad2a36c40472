"""The settings of the API and of a worker. Each is an option and an environment variable."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenspool.errors import StartError
from tokenspool.options import duration, number, option, size, whole
from tokenspool.tasks.archive.address import parse_database_url
from tokenspool.tasks.config.engine_address import parse_adapter, parse_engine_key, parse_engine_url
from tokenspool.tasks.config.exposure import (
    is_loopback,
    parse_api_key,
    parse_host_name,
    parse_origin,
)
from tokenspool.tasks.webhooks.webhook import (
    parse_allowed_target,
    parse_webhook_secret,
    parse_webhook_url,
)
from tokenspool.units import DAY, show_seconds

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_SLOTS = 2048
MAX_LEASE = 600
OUTSIDE_ENGINES = ("vllm", "llama-server")
QUANTIZATIONS = ("int8", "int4", "fp8")
YEAR = 365 * DAY


@dataclass(frozen=True)
class ProcessSettings:
    redis_url: str = option(
        "", "the Redis to use: redis://, rediss://, unix:// or sentinel://", metavar="URL"
    )
    log_level: str = option(
        "info", "the least that is logged", choices=("debug", "info", "warning", "error")
    )
    log_format: str = option("text", "the form of log lines", choices=("text", "json"))


@dataclass(frozen=True)
class ServingSettings(ProcessSettings):
    lease: float = option(
        5,
        "how long it may be silent before its jobs and batches go to another process",
        duration(1, MAX_LEASE),
        metavar="TIME",
    )
    allow_data_loss: bool = option(
        False, "start on a Redis that has no append-only file, or that evicts"
    )


@dataclass(frozen=True)
class ApiSettings(ServingSettings):
    host: str = option("127.0.0.1", "the address to listen on")
    port: int = option(8000, "the port to listen on; 0 takes a free one", whole(0, 65535))
    max_queued: int = option(
        10_000,
        "how many jobs may wait for each model; more get a 429, unless their key has few waiting",
        whole(1, 10**8),
        metavar="N",
    )
    retention: float = option(
        DAY, "how long a job is kept after its end", duration(1, 10 * YEAR), metavar="TIME"
    )
    max_retention: float | None = option(
        None,
        "the longest retention that a job may ask for (default: --retention)",
        duration(1, 10 * YEAR),
        metavar="TIME",
    )
    database_url: str = option(
        "",
        "the archive, to which ended jobs move: sqlite:////FILE, postgresql://... or none"
        " (default: SQLite beside `up`'s own Redis, else none)",
        parse_database_url,
        metavar="URL",
    )
    archive_after: float = option(
        600,
        "how long an ended job, or a complete file, stays in Redis before it moves there",
        duration(0, YEAR),
        metavar="TIME",
    )
    forget_archive: str = option(
        "", "give up the archive that has this id, if it is lost, with all in it", metavar="ID"
    )
    expect_model: tuple[str, ...] = option(
        (),
        "a model whose workers an autoscaler starts; it is kept however long it has none",
        metavar="NAME",
    )
    redis_disk: str = option(
        "",
        "a folder on the disk that Redis writes to, for --disk-reserve; `up` watches its own",
        metavar="FOLDER",
    )
    disk_reserve: int = option(
        256 * 10**6,
        "new work is refused unless that disk has this and Redis's size free; 0 turns it off",
        size(),
        metavar="SIZE",
    )
    api_processes: int | None = option(
        None,
        "processes that serve the port, each on one core"
        " (default: 1; for `up` beside a GPU, one for every four cores, at most 4)",
        whole(1, 64),
        metavar="N",
    )
    max_readers: int = option(
        10_000, "open streams and waits in one API process", whole(1, 10**6), metavar="N"
    )
    grace: float = option(
        25,
        "how long a stopping `api` (not `up`) waits for requests that cannot be resumed",
        duration(0, 3600),
        metavar="TIME",
    )
    api_key: str = option(
        "", "an admin key; with any key set, requests need one", parse_api_key, metavar="KEY"
    )
    api_key_file: str = option(
        "",
        "where --api-key is kept if it is not given; the first start makes one there and shows it",
        metavar="FILE",
    )
    metrics_key: str = option(
        "", "a key that opens only /metrics and /v1/status", parse_api_key, metavar="KEY"
    )
    allow_no_key: bool = option(
        False, "with no key set, serve other users of this host, and listen beyond loopback"
    )
    locked_file: str = option(
        "",
        "a file that records that there are keys, so that the API stays locked if Redis loses them"
        " (default: in the data folder)",
        metavar="FILE",
    )
    allowed_host: tuple[str, ...] = option(
        (), "a further host name to answer to while no key is set", parse_host_name, metavar="NAME"
    )
    cors_origin: tuple[str, ...] = option(
        (), "an origin whose pages may call the API, or *", parse_origin, metavar="ORIGIN"
    )
    batch_retention: float = option(
        7 * DAY,
        "how long an upload is kept, and a batch and its results after its end",
        duration(1, YEAR),
        metavar="TIME",
    )
    webhook_url: str = option(
        "", "the webhook of jobs and batches that name none", parse_webhook_url, metavar="URL"
    )
    webhook_secret: str = option(
        "", "signs webhooks, which need it: whsec_BASE64", parse_webhook_secret, metavar="SECRET"
    )
    webhook_allow: tuple[str, ...] = option(
        (),
        "a private host or network that webhooks may reach",
        parse_allowed_target,
        metavar="HOST",
    )
    image_urls: tuple[str, ...] = option(
        (),
        "a host or network from which images may be fetched, or public for all that are",
        parse_allowed_target,
        metavar="HOST",
    )

    def __post_init__(self) -> None:
        if self.webhook_url and not self.webhook_secret:
            raise StartError("--webhook-url needs --webhook-secret, to sign its events")
        if self.redis_disk and not Path(self.redis_disk).is_dir():
            raise StartError(f"--redis-disk {self.redis_disk} is not a folder")
        if self.max_retention and self.max_retention < self.retention:
            raise StartError(
                f"--max-retention is below --retention, {show_seconds(self.retention)}; lower both"
            )

    @property
    def may_go_without_key(self) -> bool:
        return self.allow_no_key or is_loopback(self.host)


@dataclass(frozen=True)
class WorkerSettings(ServingSettings):
    model: str = option(
        DEFAULT_MODEL, "a name on the Hugging Face hub, a folder, FILE.gguf or REPO:Q4_K_M"
    )
    revision: str | None = option(None, "the hub's branch, tag or commit (default: main)")
    name: str | None = option(None, "the name that clients use (default: --model)", metavar="ALIAS")
    task: str = option(
        "auto",
        "whether it generates text, embeds it or reranks it; auto goes by the model's files",
        choices=("auto", "generate", "embed", "rerank"),
    )
    truncation: str | None = option(
        None,
        "for requests that do not say: auto cuts a text or a chat that is too long, and disabled"
        " refuses it (default: auto for reranking and on Ollama's routes, else disabled)",
        choices=("auto", "disabled"),
    )
    matryoshka: bool = option(
        False, "allow `dimensions`, for an embedding model that was trained to have its vectors cut"
    )
    engine: str = option(
        "auto",
        "what makes the tokens; auto goes by the model, and installs an engine that it needs",
        choices=("auto", "builtin", *OUTSIDE_ENGINES),
    )
    engine_url: str = option(
        "",
        "a running engine to attach to: http://, https:// or unix://",
        parse_engine_url,
        metavar="URL",
    )
    engine_key: str = option("", "that engine's API key", parse_engine_key, metavar="KEY")
    engine_model: str = option(
        "",
        "the engine's id of the model or adapter to ask for (default: its base model)",
        metavar="ID",
    )
    engine_quantization: str = option(
        "",
        "a label for what the engine does to the weights as it loads them, such as fp8",
        metavar="LABEL",
    )
    engine_args: str = option(
        "", "further arguments, in quotes, for an engine that is started here", metavar="ARGS"
    )
    adapter: tuple[str, ...] = option(
        (), "a LoRA adapter for an outside engine to serve", parse_adapter, metavar="NAME=PATH"
    )
    device: str = option("auto", "cpu, a GPU's number, or several joined by + to spread the layers")
    concurrency: int | None = option(
        None,
        "slots: the jobs that share each step (default: by the KV pool's size)",
        whole(1, MAX_SLOTS),
        metavar="N",
    )
    low_slots: int | None = option(
        None,
        "the most slots that low jobs may hold (default: all)",
        whole(0, MAX_SLOTS),
        metavar="N",
    )
    threads: int | None = option(
        None, "CPU threads (default: the cores, within the CPU quota)", whole(1, 256), metavar="N"
    )
    dtype: str = option(
        "auto", "the weights' type", choices=("auto", "bfloat16", "float16", "float32")
    )
    quantize: str | None = option(
        None,
        "convert the weights as they are loaded: to integers on a CPU, or to FP8 on a GPU",
        choices=QUANTIZATIONS,
    )
    context: int | None = option(
        None,
        "the longest job, prompt included (default: the model's, if the KV pool holds it)",
        whole(2, 10**8),
        metavar="TOKENS",
    )
    kv_tokens: int | None = option(
        None, "the KV pool's size (default: by the memory)", whole(16, 10**9), metavar="N"
    )
    memory_fraction: float = option(
        0.9, "the share of the device's memory to use", number(0.001, 1), metavar="SHARE"
    )
    step_tokens: int | None = option(
        None, "the most tokens in one step (default: by the device)", whole(1, 65536), metavar="N"
    )
    step_timeout: float = option(
        60,
        "a longer step, or silence of an engine, counts as a hang",
        duration(0.5, DAY),
        metavar="TIME",
    )
    load_timeout: float = option(
        1800,
        "under a supervisor such as `up`, a longer load counts as a hang; downloads are left out",
        duration(1, DAY),
        metavar="TIME",
    )
    kernels: str = option(
        "auto",
        "the kernels; auto takes the fastest that pass the self-check",
        choices=(
            "auto",
            "plain",
            "triton",
            "avx512-bf16",
            "avx512-vnni",
            "avx512",
            "avx2",
            "neon",
            "portable",
        ),
    )
    speculate: str = option(
        "lookup",
        "whether a step checks drafts of a job's next tokens",
        choices=("lookup", "off"),
    )
    draft_model: str = option(
        "", "a small model with the same vocabulary, which drafts where lookup cannot", metavar="M"
    )
    kernel_dir: str = option(
        "~/.cache/tokenspool", "where compiled kernels and snapshots are kept", metavar="FOLDER"
    )
    snapshot_space: int = option(
        20 * 2**30,
        "the disk for snapshots, from which a CPU worker starts again quickly; 0 keeps none",
        size(),
        metavar="SIZE",
    )
    celery_events: bool = option(False, "answer `celery inspect`, and appear in Flower")

    def __post_init__(self) -> None:
        if self.draft_model and self.is_outside and self.speculate != "off":
            raise StartError(
                f"--draft-model is for the built-in engine; give {self.engine} its own option for"
                " that in --engine-args"
            )
        if self.engine_url and not self.is_outside:
            raise StartError("--engine-url needs --engine vllm or --engine llama-server")
        if self.quantize and self.is_outside:
            raise StartError(
                f"--quantize is for the built-in engine; give {self.engine} a quantized model"
            )

    @property
    def served_name(self) -> str:
        return self.name or self.model

    @property
    def served_names(self) -> list[str]:
        """Return the model's name and its adapters'."""
        adapters = [each.partition("=")[0] for each in self.adapter]
        return list(dict.fromkeys([self.served_name, *adapters]))

    @property
    def is_outside(self) -> bool:
        return self.engine in OUTSIDE_ENGINES

    @property
    def starts_engine(self) -> bool:
        return self.is_outside and not self.engine_url

    def given(self, names: Iterable[str]) -> list[str]:
        """Return the flags of those settings that differ from their defaults."""
        changed = (name for name in names if getattr(self, name) != getattr(WorkerSettings, name))
        return [f"--{name.replace('_', '-')}" for name in changed]
