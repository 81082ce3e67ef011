from collections.abc import Sequence
from typing import Literal, Self, final

import torch

@final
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

@final
class Scheme:
    by_rows: bool
    dtype: str
    largest: float
    least_peak: float
    def __new__(cls, recipe: str, is_gradient: bool) -> Self: ...
    def values(self) -> list[float]: ...
    def upper_bounds(self) -> list[float]: ...
    def fuses_scales(self, into_bfloat16: bool) -> bool: ...

@final
class Engine:
    name: Literal["scaled", "half", "host", "table"]
    def __new__(cls, kind: str, capability: tuple[int, int] | None) -> Self: ...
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
