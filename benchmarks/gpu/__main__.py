"""Race `tokenspool up` on a GPU, and print each figure beside its target for an H100.

It needs no network. The weights are random, in the shapes of real models. It ends with status 1 if
a row fails or a takeover changes a text, but not for a missed target.
"""

import argparse
import contextlib
import json
import shutil
import signal
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import torch

from benchmarks.gpu import checkpoints
from benchmarks.gpu.race import Peers, Race
from benchmarks.gpu.rows import ROWS, Rate, Row, name_of, pick
from benchmarks.rig import redis_program
from tokenspool.errors import StartError
from tokenspool.options import whole

IN_MEMORY = Path("/dev/shm")
# For Redis's files, and the reserve without which it takes no jobs.
SPARE_DISK_BYTES = 2 * 10**9


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="NAME,NAME", help="rows such as 8B/crowd, or all of 8B, or all of crowd")
    add("--rounds", type=whole(1, 100), default=1, metavar="N", help="of each row (default: 1)")
    add("--peer", action="append", default=[], metavar="NAME=URL", help="a server to race as well")
    add("--models", type=Path, metavar="FOLDER", help="keep the checkpoints here, and reuse them")
    add("--write-only", action="store_true", help="only write them, for a peer to load")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")
    add("--tiny", action="store_true", help="try this program out on the CPU, without FP8")
    arguments = parser.parse_args(words)
    if arguments.write_only and not arguments.models:
        parser.error("--write-only needs --models, the folder to write to")
    return arguments


def choose_rows(only: str | None, is_tiny: bool) -> list[Row]:
    try:
        rows = pick(only.split(",")) if only else ROWS
    except ValueError as error:
        raise StartError(f"--only: {error}") from error
    if is_tiny and not (rows := [row.shrunk() for row in rows if not row.server.quantize]):
        raise StartError("FP8 needs a GPU, so --tiny has none of these rows")
    return rows


def find_peers(given: list[str], rows: list[Row]) -> Peers:
    """Ask each peer for its models. It runs the rows of the server that has the same name."""
    peers: Peers = defaultdict(dict)
    wanted = sorted({row.server.name for row in rows if isinstance(row, Rate)})
    for name, _, address in (each.partition("=") for each in given):
        url = address.rstrip("/").removesuffix("/v1")
        if not url.startswith(("http://", "https://")):
            raise StartError("--peer takes NAME=URL, as in vllm=http://127.0.0.1:8001")
        try:
            with build_opener(ProxyHandler({})).open(f"{url}/v1/models", timeout=10) as answer:
                served = {model["id"] for model in json.load(answer)["data"]}
        except (OSError, ValueError, LookupError) as error:
            raise StartError(f"--peer {name} lists no models at {url}: {error}") from error
        if served.isdisjoint(wanted):
            raise StartError(f"--peer {name} must serve its model as one of {', '.join(wanted)}")
        for model in served:
            peers[model][name] = url
    return peers


@contextlib.contextmanager
def models_folder(kept: Path | None, rows: list[Row]) -> Iterator[Path]:
    """Yield a folder with room for the checkpoints: in memory if they fit, which is quicker."""
    if kept:
        yield kept.absolute()
        return
    shapes = {row.server.shape for row in rows}
    shapes |= {each.counts_with for each in shapes if each.counts_with}
    size = sum(each.own_bytes for each in shapes)
    parent = Path(tempfile.gettempdir())
    # Loading may copy a checkpoint in the host's memory.
    if IN_MEMORY.is_dir() and size < min(_free(IN_MEMORY), psutil.virtual_memory().available // 2):
        parent = IN_MEMORY
    elif size + SPARE_DISK_BYTES > _free(parent):
        raise StartError(
            f"the checkpoints take {size / 1e9:.0f} GB, and {parent} has {_free(parent) / 1e9:.0f}"
            " GB free; give --models a folder on another disk, or pick rows with --only"
        )
    with tempfile.TemporaryDirectory(prefix="tokenspool-race-", dir=parent) as folder:
        yield Path(folder)


def _free(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def report(race: Race, rows: list[Row], device_name: str, file: Path | None) -> None:
    results = sorted(race.results, key=lambda each: rows.index(each.row))
    print(f"\nOn {device_name}, with torch {torch.__version__}. The targets are for an H100.")
    print(f"{'Row':16}{'Figure':>8}{'Target':>8}", *results, sep="\n")
    print(f"The race took {race.seconds:.0f} s.")
    if file:
        described = [vars(r) | {"row": name_of(r.row), "verdict": r.verdict} for r in results]
        figures = {"device": device_name, "seconds": race.seconds, "rows": described}
        file.write_text(json.dumps(figures, indent=2))


def run(arguments: argparse.Namespace) -> int:
    rows = choose_rows(arguments.only, arguments.tiny)
    peers = find_peers(arguments.peer, rows)
    if not arguments.tiny and not torch.cuda.is_available():
        raise StartError("there is no CUDA device here; --tiny tries the race out on the CPU")
    device = torch.device("cpu" if arguments.tiny else "cuda:0")
    if arguments.write_only:
        for shape in dict.fromkeys(row.server.shape for row in rows):
            print(checkpoints.write(shape, arguments.models, device))
        return 0
    try:
        redis_program()
    except StartError as error:
        raise StartError(f"the race needs redis-server on PATH, as {error}") from error
    name = "the CPU, with tiny models" if arguments.tiny else torch.cuda.get_device_name(device)
    with models_folder(arguments.models, rows) as folder:
        race = Race(device, folder, arguments.rounds, peers)
        try:
            race.run(rows)
        finally:
            report(race, rows, name, arguments.json)
    return int(any(each.error for each in race.results))


def main(words: list[str] | None = None) -> int:
    try:
        return run(parse_arguments(words))
    except StartError as error:
        print(f"The race cannot start: {error}")
        return 2


if __name__ == "__main__":
    # As on Ctrl-C, it then prints what it has and deletes its 40 GB of checkpoints.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    raise SystemExit(main())
