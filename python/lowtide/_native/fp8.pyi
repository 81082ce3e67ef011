from collections.abc import Sequence
from typing import Literal

import torch

class Conversion:
    """What `lowtide.fp8.convert` did. It prints as a table."""

    @property
    def converted(self) -> list[str]:
        """The names of the layers that now multiply in FP8."""
    @property
    def stored(self) -> list[str]:
        """The names of those among them whose frozen weight is stored as FP8."""
    @property
    def skipped(self) -> dict[str, str]:
        """For each other linear layer, why it was left as it was."""

class Scheme:
    by_rows: bool
    dtype: str
    largest: float
    least_peak: float
    def __init__(self, recipe: str, is_gradient: bool) -> None: ...
    def values(self) -> list[float]: ...
    def upper_bounds(self) -> list[float]: ...
    def fuses_scales(self, into_bfloat16: bool) -> bool: ...

class Engine:
    name: Literal["scaled", "half", "host", "table"]
    def __init__(self, kind: str, capability: tuple[int, int] | None) -> None: ...
    def tiles(
        self, shape: tuple[int, int, int], threads: int
    ) -> list[tuple[slice, slice, list[slice]]]: ...

def select(
    layers: Sequence[object], storages: list[int], scheme: Scheme, store_frozen: bool
) -> Conversion: ...
def padded(columns: int, depth: int) -> tuple[int, int]: ...
def suits_scaled_matmul(codes: torch.Tensor, shape: tuple[int, int]) -> bool: ...
def quantize(
    source: torch.Tensor,
    weights: torch.Tensor | None,
    scheme: Scheme,
    codes: torch.Tensor,
    scales: torch.Tensor,
    threads: int,
) -> None: ...
def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, scheme: Scheme, target: torch.Tensor, threads: int
) -> None: ...
