"""The settings that `up` has beyond those of the API and a worker."""

from dataclasses import dataclass
from pathlib import Path

from tokenspool.options import option, size
from tokenspool.tasks.models.options import parse_keep_alive
from tokenspool.tasks.sharing.address import Place
from tokenspool.workers.hardware import count_cores, has_gpu_driver

CORES_PER_API_PROCESS, MAX_API_PROCESSES = 4, 4


@dataclass(frozen=True)
class UpSettings:
    data_dir: str = option(
        "~/.local/share/tokenspool", "where `up`'s own Redis keeps the jobs", metavar="FOLDER"
    )
    redis_memory: int | None = option(
        None,
        "Redis's memory limit; new work is refused above 80 percent of it"
        " (default: a quarter of the memory, at most 8GB)",
        size(10**7),
        metavar="SIZE",
    )
    devices: str = option(
        "auto", "one worker each, with slots after a colon: auto, cpu, 0:32,1:8 or 0+1"
    )
    config: str = option("", "a TOML file with a [[model]] table for each model", metavar="FILE")

    @property
    def folder(self) -> Path:
        return Path(self.data_dir).expanduser().absolute()

    @property
    def redis_folder(self) -> Path:
        return self.folder / "redis"


@dataclass(frozen=True)
class ShareSettings:
    share: Place | None = option(  # noqa: RUF009
        None,
        "the address of this machine at which others join it, over TLS, to run its jobs",
        Place.parse,
        metavar="HOST:PORT",
    )


@dataclass(frozen=True)
class JoinSettings:
    join: str = option(
        "",
        "the address that `up --share` printed on the machine whose jobs this one runs",
        metavar="ADDRESS",
    )


@dataclass(frozen=True)
class OnDemandSettings:
    keep_alive: float | None = option(
        None,
        "unload a model after this long without a job (default: only when its memory is needed)",
        parse_keep_alive,
        metavar="TIME",
    )
    model_dir: tuple[str, ...] = option(
        (), "a folder whose models admins may add through the API", metavar="FOLDER"
    )


def default_api_processes() -> int:
    """A GPU ends short jobs faster than one process takes them. A CPU's engine needs every core."""
    spare = count_cores() // CORES_PER_API_PROCESS if has_gpu_driver() else 1
    return max(1, min(spare, MAX_API_PROCESSES))
