"""Matrices in FP8: a byte a weight in e4m3, and a scale for each output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = "fp8"
CODE_TYPE = torch.float8_e4m3fn
LARGEST = 448.0
# So many weights are in float32 at a time.
WEIGHTS_PER_RUN = 2**24


class Fp8Rows(NamedTuple):
    codes: Tensor  # [rows, inputs]
    scales: Tensor  # float32 [rows]

    def to(self, device: torch.device) -> "Fp8Rows":
        return Fp8Rows(self.codes.to(device), self.scales.to(device))

    def floats(self) -> Tensor:
        return self.codes.float() * self.scales[:, None]

    def multiply(self, x: Tensor) -> Tensor:
        """Return x times the transposed matrix, in float32."""
        runs = self.codes.split(rows_per_run(self.codes))
        return torch.cat([x.float() @ run.float().T for run in runs], dim=-1) * self.scales


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """A matrix that stays where it is stored until a device asks for it."""

    outputs: int
    inputs: int
    read: Callable[[torch.device], Fp8Rows]

    @property
    def nbytes(self) -> int:
        return self.outputs * (self.inputs + 4)

    def multiply(self, x: Tensor) -> Tensor:
        return self.read(x.device).multiply(x).to(x.dtype)


def unread(outputs: int, inputs: int) -> Fp8Weight:
    """Stand in for a matrix where only its size counts."""
    return Fp8Weight(outputs, inputs, lambda device: to_fp8(torch.empty(outputs, inputs)))


def to_fp8(rows: Tensor) -> Fp8Rows:
    """Round each row, scaled so that its largest value is the type's. Every device rounds alike."""
    rows = rows.float()
    scales = (rows.abs().amax(1) * (1 / LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
    return Fp8Rows((rows / scales[:, None]).clamp_(-LARGEST, LARGEST).to(CODE_TYPE), scales)


def joined(parts: list[Fp8Rows]) -> Fp8Rows:
    """Put matrices one above the other."""
    if len(parts) == 1:
        return parts[0]
    codes = torch.cat([part.codes.view(torch.uint8) for part in parts]).view(CODE_TYPE)
    return Fp8Rows(codes, torch.cat([part.scales for part in parts]))


def rows_per_run(matrix: Tensor) -> int:
    return max(1, WEIGHTS_PER_RUN // matrix.shape[1])
