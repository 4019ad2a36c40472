"""What a sweep tries, and what it finds."""

from dataclasses import dataclass
from typing import NamedTuple


class Arrangement(NamedTuple):
    workers: int  # on the one device, each with a copy of the weights
    slots: int  # of each worker

    def __str__(self) -> str:
        return f"{self.workers}x{self.slots}"

    def devices(self, device: str) -> str:
        """Format it as `tokenspool up --devices` takes it."""
        return ",".join([f"{device}:{self.slots}"] * self.workers)


@dataclass(frozen=True)
class Measured:
    clients: int
    tokens_per_s: float
    first_token_p50_ms: float
    first_token_p95_ms: float
    gap_p50_ms: float
    gap_p95_ms: float
    peak_memory_bytes: int
    cached_share: float  # of the prompts' tokens


@dataclass(frozen=True)
class Trial:
    arrangement: Arrangement
    measured: Measured | None = None
    error: str | None = None


@dataclass(frozen=True)
class Budget:
    """The most latency that is allowed, at the 95th percentile."""

    first_token_ms: float
    gap_ms: float

    def allows(self, measured: Measured) -> bool:
        is_prompt = measured.first_token_p95_ms <= self.first_token_ms
        return is_prompt and measured.gap_p95_ms <= self.gap_ms

    def __str__(self) -> str:
        first = f"{self.first_token_ms:,.0f} ms to the first token"
        return f"{first} and {self.gap_ms:,.0f} ms between tokens"
