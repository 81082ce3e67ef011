"""How far the outputs of the probe's runs are from each other."""

import contextlib
from typing import Any, NamedTuple

import torch


class Differences(NamedTuple):
    """Mirrors the type of this name in the `lowtide-chunk` crate."""

    noise: float
    neighbours: float
    moved: float
    reads_batch: bool = False
    is_discrete: bool = False


def between_runs(values: list[Any], reads_batch: bool) -> Differences:
    if not all(isinstance(it, torch.Tensor) for it in values):
        neighbours, moved = (float(not are_equal(values[0], it)) for it in values[2:])
        return Differences(0.0, neighbours, moved)
    first, repeated, changed, smaller = map(_as_floats, values)
    pairs = [(first, repeated), (first, changed), (first, smaller)]
    if [it.shape[:1] for it in (first, changed, smaller)] == [(3,), (3,), (2,)]:
        pairs[1:] = (first[1], changed[1]), (first[1:], smaller)
    is_discrete = _is_discrete(values[0])
    size = _root_mean_square(first)
    noise, neighbours, moved = (_distance(*pair, size) for pair in pairs)
    return Differences(noise, neighbours, moved, reads_batch, is_discrete)


def between(right: torch.Tensor, got: torch.Tensor, noise: float) -> Differences:
    is_discrete = _is_discrete(right)
    right, got = _as_floats(right), _as_floats(got)
    return Differences(
        noise, 0.0, _distance(right, got, _root_mean_square(right)), True, is_discrete
    )


def _is_discrete(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _as_floats(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    wide = dense.to(torch.promote_types(dense.dtype, torch.float32))
    # Masked scores would hide every other difference.
    return wide.where(wide.abs() < 1e8, 0)


def _distance(a: torch.Tensor, b: torch.Tensor, size: float) -> float:
    """Compares the part that both have, since padding may have been trimmed."""
    if a.dim() != b.dim():
        return 1.0
    common = tuple(slice(min(pair)) for pair in zip(a.shape, b.shape, strict=True))
    distance = _root_mean_square(a[common] - b[common])
    return distance and distance / max(size, distance)


def _root_mean_square(tensor: torch.Tensor) -> float:
    if not tensor.numel():
        return 0.0
    return float(torch.func.debug_unwrap(tensor.abs().square().mean().sqrt()).max())


def are_equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        if isinstance(a, torch.Tensor):
            return bool(torch.equal(a, b))
        return bool(same.all() if hasattr(same := a == b, "all") else same)
    return False
