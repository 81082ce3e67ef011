"""Calls a function on a few rows, notes what it does, and undoes its effects."""

import contextlib
import functools
import math
import random
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

from lowtide._chunked.state import Snapshot
from lowtide._compat import C, interrupts
from lowtide._profile.probes import has_handler
from lowtide._torch import devices, modes

aten = torch.ops.aten
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")
# After these, a row's place in a product depends on the other rows.
_ROUTING = ("sort", "topk", "grouped")
# How many random numbers these take for a row depends on its values.
_SAMPLING = ("rrelu", "poisson", "dirichlet", "standard_gamma", "binomial")
_OPEN_GATE = (-0.6, -0.4, 0.4, -0.1, 0.2, 0.7, -0.3)
_PRODUCTS = ("mm", "conv", "rnn", "attention")
_FP8_EPSILON = torch.finfo(torch.float8_e4m3fn).eps
# Its multiples spread evenly over the unit interval, so a loop that draws again and again ends.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_thread = threading.local()


class Trial(modes.Mode):
    """Some calls. Dropout keeps everything in them, so that batches of any size can be compared.

    Given `gates`, the ids of some weights, it reads those as if they were not zero, and every
    element of a random float tensor is the same.
    """

    is_passive = True

    def __init__(self, snapshot: Snapshot, gates: Collection[int] | None) -> None:
        super().__init__()
        self._snapshot, self._gates = snapshot, gates
        self._undo, self._rewind = contextlib.ExitStack(), contextlib.ExitStack()
        # The storages that it has made or written, and whether each was computed from the batch.
        self._reads_batch: dict[int, bool] = {}
        self._generators: set[torch.Generator] = set()
        self._draws_fixed = 0
        # Each op with the shapes of its results.
        self.ops: list[object] = []
        # Equal for calls that got the same random numbers.
        self.drawn: list[object] = []
        self.epsilon = 0.0
        self.routes = self.has_state = self.counts_words = False
        self.batch_norm: torch.nn.Module | None = None

    @interrupts.contextmanager
    def undone(self) -> Iterator[None]:
        with self._undo as undo:
            undo.callback(self._restore)
            yield

    def _restore(self) -> None:
        self.has_state |= self._snapshot.restore()

    @interrupts.contextmanager
    def calling(self) -> Iterator[None]:
        """Each call begins with the same random state."""
        outer, before = current(), _host_random_states()
        self._generators, self._draws_fixed = set(), 0
        with self._rewind as rewind:
            rewind.callback(setattr, _thread, "trial", outer)
            rewind.callback(self._rewind_host, before)
            _thread.trial = self
            with self:
                yield

    def _rewind_host(self, before: list[tuple[Any, Any]]) -> None:
        for (restore, then), (_, now) in zip(before, _host_random_states(), strict=False):
            if now != then:
                self.drawn.append(now)
                restore(then)

    def mark(self, value: Any) -> Any:
        """`value` is cut from the batch."""
        self._reads_batch.update(dict.fromkeys(map(_storage, _tensors(value)), True))
        return value

    def reads_batch(self, value: Any) -> bool:
        return any(self._reads_batch.get(key := _storage(it)) and key for it in _tensors(value))

    def note_call(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        self._snapshot.add(module)
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            # A weight of zero would hide it from the outputs.
            is_first = self.batch_norm is None and self.reads_batch(args)
            self.batch_norm = module if is_first else self.batch_norm

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_handler(types):
            return NotImplemented
        schema, kwargs = getattr(func, "_schema", None), kwargs or {}
        declared, name = (schema.arguments, schema.name) if schema else ((), str(func))
        given = dict(zip((it.name for it in declared), args, strict=False)) | kwargs
        with C.DisableTorchFunction():
            written = _tensors([given.get(it.name) for it in declared if _is_written(it)])
            for tensor in written:
                self._back_up(tensor)
            inputs = _tensors((args, kwargs))
            copies_form = name.endswith("_like") or name.startswith("aten::new_")
            reads_batch = not copies_form and self.reads_batch(inputs)
            read = set(map(_storage, inputs))
            if self._gates and not written:
                args = _pytree.tree_map_only(torch.nn.Parameter, self._opened, args)
            self.counts_words |= reads_batch and bool(given.get("scale_grad_by_freq"))
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            result = self._draw(func, given, len(args))
        else:
            result = func(*args, **kwargs)
        with C.DisableTorchFunction():
            results = _tensors(result)
            fresh = [it for it in results if _storage(it) not in read]
            self._reads_batch.update(dict.fromkeys(map(_storage, (*written, *fresh)), reads_batch))
            self.ops.append((name, [it.is_nested or it.shape for it in results]))
            if reads_batch and fresh:
                self._note_rounding(name, fresh[0])
        return result

    def _opened(self, weight: torch.Tensor) -> torch.Tensor:
        if id(weight) not in (self._gates or ()):
            return weight
        # A vector may be a scale, which has to be positive.
        period = torch.tensor(_OPEN_GATE if weight.dim() > 1 else list(map(abs, _OPEN_GATE)))
        period = (period / math.sqrt(weight.shape[1:].numel())).to(weight)
        return period.repeat(weight.numel() // len(period) + 1)[: weight.numel()].view(weight.shape)

    def _note_rounding(self, name: str, result: torch.Tensor) -> None:
        self.routes |= any(word in name for word in _ROUTING + _SAMPLING)
        if "fp8" in name:
            self.epsilon = _FP8_EPSILON
        elif result.is_floating_point() or result.is_complex():
            self.epsilon = max(self.epsilon, torch.finfo(_computed_as(name, result)).eps)

    def _back_up(self, tensor: torch.Tensor) -> None:
        if (key := _storage(tensor)) and key not in self._reads_batch:
            storage = tensor.untyped_storage()
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            self.has_state = True
            self._undo.callback(_put_back, whole, whole.clone())

    def _draw(self, func: Any, given: dict[str, Any], positional: int) -> Any:
        op, first = func.overloadpacket, next(iter(given.values()))
        if op is aten.native_dropout:
            return first.clone(), torch.ones_like(first, dtype=torch.bool)
        if op in (aten.bernoulli, aten.bernoulli_):
            return first.fill_(1) if op is aten.bernoulli_ else torch.ones_like(first)
        if op is aten.randperm and "out" not in given:
            # A real draw might leave the row in question where it is.
            options = {key: given.get(key) for key in ("dtype", "device")}
            return torch.arange(first, **options).roll(1)
        draws = not any(it.name in _DROPOUT_ARGUMENTS for it in func._schema.arguments)
        if draws:
            self._rewind_later(given.get("generator"), given.get("device"), first)
        items = [(key, 0.0 if key in _DROPOUT_ARGUMENTS else it) for key, it in given.items()]
        result = func(*(it for _, it in items[:positional]), **dict(items[positional:]))
        for tensor in _tensors(result) if draws else ():
            if self._gates is not None and tensor.is_floating_point():
                self._draws_fixed += 1
                tensor.fill_(self._draws_fixed * _GOLDEN_RATIO % 1)
                self.drawn.append(None)
            else:
                self.drawn.append(tensor.shape)
        return result

    def _rewind_later(self, generator: Any, place: torch.device | None, first: Any) -> None:
        if generator is None and (device := devices.find(place or getattr(first, "device", None))):
            generator = device.generator
        if generator is not None and generator not in self._generators:
            self._generators.add(generator)
            self._rewind.enter_context(devices.rewinding(generator))


def current() -> Trial | None:
    trial: Trial | None = getattr(_thread, "trial", None)
    return trial


def observing(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Module.__call__`."""

    @functools.wraps(call)
    def __call__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (trial := current()) is not None:
            trial.note_call(module, args)
        return call(module, *args, **kwargs)

    return __call__


class EagerStance:
    """Stands in for the stance of `torch.compile`, which would compile again for so few rows."""

    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        is_ours = name == "stance" and current() is not None
        return "force_eager" if is_ours else getattr(self._real, name)


def _host_random_states() -> list[tuple[Callable[[Any], None], Any]]:
    states: list[tuple[Callable[[Any], None], Any]] = [(random.setstate, random.getstate())]
    if numpy_random := sys.modules.get("numpy.random"):
        kind, keys, *rest = numpy_random.get_state()
        states.append((numpy_random.set_state, (kind, keys.tolist(), *rest)))
    return states


def _computed_as(name: str, result: torch.Tensor) -> torch.dtype:
    """Products of float32 may be computed in fewer bits. TF32 has as many as float16."""
    if result.dtype is not torch.float32 or not any(word in name for word in _PRODUCTS):
        return result.dtype
    backend: Any = torch.backends.cuda if result.is_cuda else torch.backends.mkldnn
    precision = "tf32" if result.is_cuda and "mm" not in name else backend.matmul.fp32_precision
    return {"tf32": torch.float16, "bf16": torch.bfloat16}.get(precision, result.dtype)


def _is_written(argument: Any) -> bool:
    # Batch norm does not declare its writes.
    is_declared = argument.alias_info is not None and argument.alias_info.is_write
    return bool(is_declared or argument.name.startswith("running_"))


def _put_back(whole: torch.Tensor, then: torch.Tensor) -> None:
    if whole.untyped_storage().nbytes() >= len(then):
        whole.copy_(then)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [it for it in _pytree.tree_leaves(value) if isinstance(it, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    """It is 0 for a tensor that has none."""
    tensor = torch.func.debug_unwrap(tensor)
    return int(tensor.untyped_storage()._cdata) if C._has_storage(tensor) else 0
