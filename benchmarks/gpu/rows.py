"""What the race runs, with each row's target on an H100."""

from dataclasses import dataclass, replace

from benchmarks.gpu.checkpoints import QWEN3_0_6B, QWEN3_1_7B, QWEN3_8B, QWEN3_30B_A3B
from benchmarks.gpu.servers import Server
from benchmarks.gpu.workloads import CROWD, EDIT, LABELS, LONG, SAMPLED, SHEET, SOLO, TEAM, Workload

# The most that any workload holds: 256 jobs of crowd, each at its greatest length.
KV_TOKENS = CROWD.clients * (CROWD.own_tokens + CROWD.output_tokens[1])

LARGE = Server("8B", QWEN3_8B, KV_TOKENS)
IN_FP8 = Server("8B-fp8", QWEN3_8B, quantize="fp8")
DRAFTING = Server("8B-drafts", QWEN3_8B.counting(), drafts=True)
SMALL = Server("small", QWEN3_1_7B, KV_TOKENS)
EXPERTS = Server("experts", QWEN3_30B_A3B, KV_TOKENS)
PAIR = Server("pair", QWEN3_0_6B, workers=2, drafts=True)


@dataclass(frozen=True)
class Rate:
    server: Server
    title: str
    workload: Workload
    target: int
    counts_requests: bool = False  # or else output tokens
    as_batch: bool = False

    def shrunk(self) -> "Rate":
        return replace(self, server=self.server.shrunk(), workload=self.workload.shrunk())


@dataclass(frozen=True)
class Takeover:
    server: Server
    title: str
    tokens: int

    def shrunk(self) -> "Takeover":
        # A tiny model is quick, and its job must outlast the kill.
        return replace(self, server=self.server.shrunk(), tokens=2 * self.tokens)


Row = Rate | Takeover

ROWS: list[Row] = [
    Rate(LARGE, "solo", SOLO, 155),
    Rate(IN_FP8, "solo", SOLO, 240),
    Rate(DRAFTING, "edit", EDIT, 450),
    Rate(LARGE, "team", TEAM, 2800),
    Rate(LARGE, "crowd", CROWD, 12_000),
    Rate(LARGE, "sampled", SAMPLED, 11_500),
    Rate(LARGE, "long", LONG, 150),
    Rate(LARGE, "sheet", SHEET, 12_000),
    Rate(SMALL, "crowd", CROWD, 24_000),
    Rate(SMALL, "labels", LABELS, 1000, counts_requests=True),
    Rate(SMALL, "batch", LABELS, 1000, counts_requests=True, as_batch=True),
    Rate(EXPERTS, "solo", SOLO, 630),
    Rate(EXPERTS, "team", TEAM, 3900),
    Rate(EXPERTS, "crowd", CROWD, 16_000),
    Takeover(PAIR, "takeover", 2000),
]


def name_of(row: Row) -> str:
    return f"{row.server.name}/{row.title}"


def pick(names: list[str]) -> list[Row]:
    """Return the rows that have any of these names, or such a server or title."""

    def names_of(row: Row) -> set[str]:
        return {name_of(row), row.server.name, row.title}

    if unknown := set(names).difference(*map(names_of, ROWS)):
        known = ", ".join(map(name_of, ROWS))
        raise ValueError(f"{min(unknown)!r} is no row, nor half of a row's name; they are {known}")
    return [row for row in ROWS if names_of(row) & set(names)]
