"""Measures whether a function treats each row by itself. The `lowtide-chunk` crate judges."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lowtide import _native
from lowtide._chunked import differences
from lowtide._chunked.state import Snapshot
from lowtide._chunked.trial import Trial, current
from lowtide._compat import fallback, patches, table
from lowtide._structures import Leaf
from lowtide._torch import dynamo, modes

# Calls the function with a value for each leaf of its arguments, and takes its output apart.
Run = Callable[[list[Any]], tuple[Any, list[Leaf]]]
# A weight that is smaller than this everywhere may be a gate that starts closed.
_CLOSED = 1e-3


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
        runs = _Runs(call, run, leaves)
        with dynamo.untraced(), patches.installed(table.CHUNKED):
            for root in (owner, *(leaf.value for leaf in leaves if leaf.shape is None)):
                runs.snapshot.add(root)
            found = runs.compare_rows(None, is_same)
            # Noise differs between batches of two sizes, and a gate at zero hides what it mixes.
            if (gates := _gates_of(runs.snapshot)) or found.draws:
                # The function may not accept such values.
                with contextlib.suppress(_RejectedError):
                    found = runs.compare_rows(gates, is_same)
            if found.has_state:
                with contextlib.suppress(_RejectedError):
                    runs.compare_parts(found)
        self._modules = [weakref.ref(it) for it in runs.snapshot.modules.values()]


class _RejectedError(Exception):
    """The function has raised on fixed numbers or opened gates."""


class _Found(NamedTuple):
    """What four runs showed. The first three fields mirror `Runs` in the `lowtide-chunk` crate."""

    epsilon: float
    are_alike: bool
    draws: bool
    has_state: bool
    gates: set[int] | None
    noise: float
    last_output: list[Leaf]


class _Tried(NamedTuple):
    trial: Trial
    # Those of its last call.
    output: list[Leaf]
    # What it computed from the batch and left in modules, by their ids and its name there.
    state: dict[tuple[int, str], torch.Tensor]


class _Runs:
    def __init__(self, call: _native.ChunkedCall, run: Run, leaves: list[Leaf]) -> None:
        self._call, self._run, self._leaves = call, run, leaves
        self._chosen = call.probe_rows(_measures(leaves, call.is_split))
        self.snapshot = Snapshot()

    def compare_rows(self, gates: set[int] | None, is_same: Callable[[int], bool]) -> _Found:
        trials, outputs, _ = zip(*(self._try(gates, rows) for rows in self._chosen), strict=True)
        first, _, changed, smaller = trials
        if first.batch_norm is not None:
            self._call.refuse_batch_norm(_name_of(first.batch_norm, self.snapshot))
        if first.counts_words:
            self._call.refuse_counting_embedding()
        with torch.no_grad():
            measured = [
                differences.between_runs(
                    [it.value for it in leaf], first.reads_batch(leaf[0].value)
                )
                for leaf in zip(*outputs, strict=False)
            ]
        are_alike = first.ops == changed.ops and not first.routes
        draws = any(it.drawn != first.drawn for it in (changed, smaller))
        runs = first.epsilon or torch.finfo(torch.float32).eps, are_alike, draws
        self._call.judge(list(outputs), measured, runs, is_same)
        noise = max((it.noise for it in measured), default=0.0)
        return _Found(*runs, first.has_state, gates, noise, outputs[-1])

    def compare_parts(self, found: _Found) -> None:
        """Two calls on two rows each have to do what one call on all four does."""
        first, second = self._chosen[0][:2], self._chosen[-1]
        parts = self._try(found.gates, first, second)
        pairs = [
            (".".join(alone.path), alone.value, after.value)
            for alone, after in zip(found.last_output, parts.output, strict=False)
            if isinstance(alone.value, torch.Tensor) and isinstance(after.value, torch.Tensor)
        ]
        if parts.state and not found.draws:
            whole = self._try(found.gates, first + second).state
            for owner, name in parts.state.keys() & whole.keys():
                label = f"{name} in {_name_of(self.snapshot.modules[owner], self.snapshot)}"
                pairs.append((label, whole[owner, name], parts.state[owner, name]))
        with torch.no_grad():
            changes: list[Any] = [
                (name, differences.between(right, got, found.noise)) for name, right, got in pairs
            ]
        self._call.judge_state(changes, found[:3])

    def _try(self, gates: set[int] | None, *batches: list[int]) -> _Tried:
        try:
            with contextlib.suppress(RuntimeError), torch.no_grad():
                return self._attempt(Trial(self.snapshot, gates), batches)
            # It may take gradients itself.
            return self._attempt(Trial(self.snapshot, gates), batches)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise (self._call.failure() if gates is None else _RejectedError) from error

    def _attempt(self, trial: Trial, batches: tuple[list[int], ...]) -> _Tried:
        losses = _losses_in(self.snapshot)
        with trial.undone():
            for rows in batches:
                values = [
                    trial.mark(_rows_of(leaf.value, rows)) if is_split else leaf.value
                    for leaf, is_split in zip(self._leaves, self._call.is_split, strict=True)
                ]
                with trial.calling():
                    # An output may be a buffer that is about to be put back.
                    output = [Leaf(it.path, None, _copy(it.value)) for it in self._run(values)[1]]
            state = {
                (key, name): _copy(tensor)
                for key, module in self.snapshot.modules.items()
                for name in (*module._buffers, *losses.get(key, ()))
                if trial.reads_batch(tensor := getattr(module, name, None))
            }
        return _Tried(trial, output, state)


def _gates_of(snapshot: Snapshot) -> set[int]:
    """The ids of trained weights that are all but zero."""
    weights = {
        id(it): it
        for module in snapshot.modules.values()
        for name, it in module._parameters.items()
        if type(it) is torch.nn.Parameter and it.requires_grad and "bias" not in name
        if it.is_floating_point() and it.layout is torch.strided and it.numel() and not it.is_meta
    }
    with torch.no_grad(), modes.unseen():
        return {key for key, it in weights.items() if max(map(abs, it.aminmax())) < _CLOSED}


def _losses_in(snapshot: Snapshot) -> dict[int, list[str]]:
    """For each module, the attributes in which the last real chunk has left a loss."""
    return {
        key: [
            name
            for name, it in vars(module).items()
            if isinstance(it, torch.Tensor) and it.grad_fn is not None and not it.dim()
        ]
        for key, module in snapshot.modules.items()
    }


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
