"""Measures whether a function treats each row by itself. The `lowtide-chunk` crate judges."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lowtide import _native
from lowtide._chunked.state import Snapshot
from lowtide._chunked.trial import Trial, current
from lowtide._compat import fallback, patches, table
from lowtide._structures import Leaf
from lowtide._torch import dynamo, modes

# Calls the function with a value for each leaf of its arguments, and takes its output apart.
Run = Callable[[list[Any]], tuple[Any, list[Leaf]]]


class Differences(NamedTuple):
    """Mirrors the type of this name in the `lowtide-chunk` crate."""

    noise: float
    neighbours: float
    moved: float
    reads_batch: bool = False
    is_discrete: bool = False


class Probe:
    def __init__(self) -> None:
        # Those that the last probe met.
        self._modules: list[weakref.ref[torch.nn.Module]] = []

    def modes_of_modules(self) -> int:
        """Changes when a module is switched between training and evaluation."""
        return hash(tuple(getattr(it(), "training", None) for it in self._modules))

    def run(
        self,
        call: _native.ChunkedCall,
        owner: Any,
        run: Run,
        leaves: list[Leaf],
        is_same: Callable[[int], bool],
    ) -> None:
        """Raises unless chunks give the whole batch's result."""
        snapshot = Snapshot()
        with dynamo.untraced(), patches.installed(table.CHUNKED):
            for root in (owner, *(leaf.value for leaf in leaves if leaf.shape is None)):
                snapshot.add(root)
            chosen = call.probe_rows(_measures(leaves, call.is_split))
            tried = (_try(call, snapshot, run, leaves, rows) for rows in chosen)
            trials, outputs = zip(*tried, strict=True)
        self._modules = [weakref.ref(it) for it in snapshot.modules.values()]
        first, _, changed, _ = trials
        if first.batch_norm is not None:
            call.refuse_batch_norm(_name_of(first.batch_norm, snapshot))
        with torch.no_grad():
            differences = [
                _differences([it.value for it in leaf], first.reads_batch(leaf[0].value))
                for leaf in zip(*outputs, strict=False)
            ]
        are_alike = first.ops == changed.ops and not first.routes
        runs = (
            first.epsilon or torch.finfo(torch.float32).eps,
            are_alike,
            any(it.draws for it in trials),
        )
        call.judge(list(outputs), differences, runs, is_same)


def is_possible(leaves: list[Leaf]) -> bool:
    """It needs values, and has to wait for them."""
    tensors = [leaf.value for leaf in leaves if leaf.shape is not None]
    if current() is not None or not fallback.works(table.CHUNKED) or modes.is_tracing():
        return False
    is_capturing = any(it.is_cuda for it in tensors) and torch.cuda.is_current_stream_capturing()
    return not is_capturing and not any(it.is_meta for it in tensors)


def _measures(leaves: list[Leaf], is_split: list[bool]) -> list[list[int]]:
    """How large each row is: by masks and padded tokens, by plain integers, then by its values."""
    counts, numbers, ranks = [], [], []
    for value in (it.value for it in itertools.compress(leaves, is_split)):
        if isinstance(value, list | tuple) and all(type(it) is int for it in value):
            numbers.append([min(abs(it), 2**62) for it in value])
        elif type(value) is torch.Tensor and value.layout is torch.strided:
            # Under `vmap` it has no values, and a row may have no elements.
            with contextlib.suppress(RuntimeError, IndexError), torch.no_grad():
                if value.is_floating_point():
                    largest = _by_rows(value, lambda it: it.abs().reshape(len(it), -1).amax(1))
                    ranks.append(largest.unique(return_inverse=True)[1].tolist())
                elif value.dim() == 1:
                    numbers.append(value.long().tolist())
                elif value.dim() == 2:
                    counts.append(_by_rows(value, lambda it: it.count_nonzero(1)).tolist())
                    if value.dtype is torch.bool and not value[:, 0].any():  # It marks padding.
                        counts[-1] = [-it for it in counts[-1]]
    return counts + numbers + ranks


def _by_rows(batch: torch.Tensor, reduce: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """In pieces, since there may be no room for a temporary as large as the batch."""
    return torch.cat([reduce(it) for it in batch.chunk(64)]).cpu()


def _try(
    call: _native.ChunkedCall, snapshot: Snapshot, run: Run, leaves: list[Leaf], rows: list[int]
) -> tuple[Trial, list[Leaf]]:
    def attempt() -> tuple[Trial, list[Leaf]]:
        trial = Trial(snapshot)
        values = [
            trial.mark(_rows_of(leaf.value, rows)) if is_split else leaf.value
            for leaf, is_split in zip(leaves, call.is_split, strict=True)
        ]
        with trial.running():
            output = run(values)[1]
            # An output may be a buffer that is about to be put back.
            return trial, [Leaf(it.path, None, _copy(it.value)) for it in output]

    try:
        with contextlib.suppress(RuntimeError), torch.no_grad():
            return attempt()
        # It may take gradients itself.
        return attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise call.failure() from error


def _rows_of(value: Any, rows: list[int]) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided:
            return torch.cat([value[at : at + 1] for at in rows])
        return value.index_select(0, torch.tensor(rows, device=value.device))
    if isinstance(value, list | tuple | range):
        return (tuple if isinstance(value, tuple) else list)(value[at] for at in rows)
    return getattr(value, "iloc", value)[rows]


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _name_of(layer: torch.nn.Module, snapshot: Snapshot) -> str:
    for model in snapshot.modules.values():
        if name := next((name for name, it in model.named_modules() if it is layer), ""):
            return f"{name} ({type(layer).__name__})"
    return type(layer).__name__


def _differences(values: list[Any], reads_batch: bool) -> Differences:
    if not all(isinstance(it, torch.Tensor) for it in values):
        neighbours, moved = (float(not are_equal(values[0], it)) for it in values[2:])
        return Differences(0.0, neighbours, moved)
    first, repeated, changed, smaller = map(_as_floats, values)
    pairs = [(first, repeated), (first, changed), (first, smaller)]
    if [it.shape[:1] for it in (first, changed, smaller)] == [(3,), (3,), (2,)]:
        pairs[1:] = (first[1], changed[1]), (first[1:], smaller)
    is_discrete = not (values[0].is_floating_point() or values[0].is_complex())
    size = _root_mean_square(first)
    noise, neighbours, moved = (_distance(*pair, size) for pair in pairs)
    return Differences(noise, neighbours, moved, reads_batch, is_discrete)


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
