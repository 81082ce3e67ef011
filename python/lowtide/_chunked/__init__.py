"""`chunked`: a whole batch's outputs, in one chunk's memory."""

import contextlib
import functools
import inspect
import numbers
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Self

import torch

from lowtide import _native
from lowtide._chunked import differences, probe, ranks, state, trial
from lowtide._compat import interrupts
from lowtide._engine import parallel, session, steps
from lowtide._engine.regions import keep, region
from lowtide._structures import Builder, Leaf, Rows, take_apart
from lowtide._torch import dynamo, pool

_TOWERS = ("vision_model", "text_model")


def chunked(
    fn: Callable[..., Any],
    size: int | Literal["auto"] = 64,
    *,
    split: Iterable[str | int] | str | int | None = None,
    check: bool = True,
) -> "Chunked":
    """Returns a callable that is used like ``fn``, but runs the batch a chunk at a time.

    Its outputs are ordinary full-batch tensors, so any loss may follow. Backward replays each
    chunk's recorded ops. If chunks would not give the whole batch's result, the call raises.

    Args:
        fn: A module or a function. Given a module, the result is a module with the same weights
            and state dict.
        size: The rows in a chunk, or, inside a `Budget`, ``"auto"`` for the most that fit.
        split: The names, keys or positions of the arguments that carry the batch. By default,
            every tensor is split along its first dimension, unless that is 1.
        check: Now and then, try ``fn`` on a few rows to see that they do not depend on each other.
            With ``False``, the result is that of running the chunks one after the other.
    """
    if not callable(fn):
        raise TypeError(
            f"lowtide.chunked: fn must be a module or a function, not {type(fn).__name__}\n"
            "help: write lowtide.chunked(encoder)(x), not lowtide.chunked(encoder(x))"
        )
    is_number = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    if not (int(size) >= 1 if is_number else size == "auto"):
        raise (ValueError if is_number or isinstance(size, str) else TypeError)(
            f'lowtide.chunked: size must be a whole number of at least 1, or "auto", not {size!r}'
            "\nhelp: it is the number of rows that fit in memory at once"
        )
    names = [split] if isinstance(split, str | int) else split
    kind = ChunkedModule if isinstance(fn, torch.nn.Module) else Chunked
    return kind(fn, _Runner(int(size) if is_number else None, names, bool(check)))


class Chunked:
    """What `chunked` returns. Attributes that it does not have are those of ``fn``."""

    def __init__(self, fn: Any, runner: "_Runner") -> None:
        # Not by `setattr`, with which a module would adopt `fn` as a child.
        vars(self).update(_fn=fn, _runner=runner)

    @property
    def last(self) -> _native.ChunkReport | None:
        """What the last call did, and what it holds until backward."""
        report: _native.ChunkReport | None = self._runner.last
        return report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._runner.call(self._fn, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_fn" not in vars(self):
            raise AttributeError(name)
        return getattr(self._fn, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A method that is bound to the stand-in would call itself if `fn` had it.
        if self._owns(name) or getattr(value, "__self__", None) is self:
            object.__setattr__(self, name, value)
        else:
            setattr(self._fn, name, value)

    def __delattr__(self, name: str) -> None:
        if self._owns(name):
            object.__delattr__(self, name)
        else:
            delattr(self._fn, name)

    def _owns(self, name: str) -> bool:
        is_machinery = name.startswith("_") and hasattr(type(self), name)
        return "_fn" not in vars(self) or name in vars(self) or is_machinery or name == "forward"

    def __repr__(self) -> str:
        return f"chunked({self._fn!r}, size={self._runner.size or 'auto'!r})"


class _Forward:
    """A method with the signature of the module's own, by which trainers choose what to pass."""

    def __get__(self, stand_in: Any, kind: type | None = None) -> Any:
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._runner.call(self._fn, args, kwargs)

        if stand_in is None:
            return forward
        if not torch.compiler.is_compiling() and hasattr(stand_in, "_fn"):
            with contextlib.suppress(AttributeError, TypeError, ValueError):  # It has none.
                vars(forward)["__signature__"] = inspect.signature(type(stand_in._fn).forward)
        return types.MethodType(forward, stand_in)


class ChunkedModule(Chunked, torch.nn.Module):
    """Stands in for a module: it has the same children, weights and buffers, by the same names."""

    forward = _Forward()

    def __init__(self, fn: Any, runner: "_Runner") -> None:
        torch.nn.Module.__init__(self)
        Chunked.__init__(self, fn, runner)
        shared: tuple[str, ...] = (
            "_modules",
            "_parameters",
            "_buffers",
            "_non_persistent_buffers_set",
        )
        shared += ("_load_state_dict_post_hooks",)
        vars(self).update({name: getattr(fn, name) for name in shared})
        del vars(self)["training"]

    def _lowtide_original(self) -> Any:
        """A profile takes the two for one model."""
        return self._fn

    def __getitem__(self, key: Any) -> Any:
        return self._fn[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.Module.__call__(self, *args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        self._fn.train(mode)
        return self

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        self._fn.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._fn._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._fn.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._fn._load_from_state_dict(*args, **kwargs)


class _Runner:
    def __init__(
        self, size: int | None, split: Iterable[str | int] | None, check: bool = True
    ) -> None:
        self.size, self.split = size, None if split is None else [str(it) for it in split]
        self._probe = probe.Probe() if check else None
        self.last: _native.ChunkReport | None = None
        self._chunker = _native.Chunker()
        self._has_warned = False
        self._towers: dict[str, _Runner] = {}
        self._pool = pool.PoolHandle(simulate_oom=False)
        _hide_from_dynamo()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runner, (self.size, self.split, self._probe is not None)

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with steps.as_outermost_call(fn):
            if (ddp := parallel.ddp_of(fn)) is None:
                return self._in_chunks(fn, fn, *args, **kwargs)
            # Its forward has collectives, and ranks may have different numbers of chunks.
            with parallel.inner_call_wrapped(ddp, functools.partial(self._in_chunks, ddp.module)):
                return fn(*args, **kwargs)

    def _by_towers(self, clip: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Chunks the two encoders, so that the similarities and the loss see the whole batch."""
        towers = {name: clip._modules[name] for name in _TOWERS}
        try:
            for name, tower in towers.items():
                if name not in self._towers:
                    self._towers[name] = _Runner(self.size, None, self._probe is not None)
                clip._modules[name] = ChunkedModule(tower, self._towers[name])
            result = fn(*args, **kwargs)
        finally:
            clip._modules.update(towers)
        reports = (it.last for it in self._towers.values() if it.last is not None)
        self.last = max(reports, key=lambda it: it.chunks, default=None)
        return result

    def _in_chunks(self, owner: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.split is None and (clip := _clip_of(owner)) is not None:
            return self._by_towers(clip, fn, *args, **kwargs)
        recorder = session.recorder() if torch.is_grad_enabled() else None
        if self.size is None and recorder is not None and not recorder.in_block:
            raise ValueError(
                'lowtide.chunked: size="auto" needs a limit to fill, but no Budget is open\n'
                "help: call it inside `with lowtide.Budget(...):`, or give size a number"
            )
        leaves, positional, keywords = _arguments(owner, args, kwargs)
        prober = self._probe if self._probe and probe.is_possible(leaves) else None
        modes = prober.modes_of_modules() if prober else None
        call = _native.ChunkedCall(leaves, self.split, self.size, self._chunker, recorder, modes)
        is_on_cpu = all(leaf.value.is_cpu for leaf in leaves if leaf.shape is not None)
        if recorder is not None and not recorder.in_block and is_on_cpu:
            # Every chunk takes the same blocks, and would otherwise pay for their pages afresh.
            self._pool.cache_without_limit()
        cutters = [_cutter(*it, self.size) for it in zip(leaves, call.is_split, strict=True)]

        def run(values: list[Any]) -> tuple[Builder, list[Leaf]]:
            new = iter(values)
            its_args = [build(new) for build in positional]
            try:
                result = fn(*its_args, **{key: build(new) for key, build in keywords.items()})
            finally:
                # Chunks that shared a cast weight would add up its gradient in half precision.
                torch.clear_autocast_cache()
            output: list[Leaf] = []
            return take_apart(result, ["output"], None, output), output

        def run_chunk(rows: slice) -> Builder:
            try:
                build, output = run([cut(rows) for cut in cutters])
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                if not isinstance(error, torch.OutOfMemoryError) and (note := call.note()):
                    error.add_note(note)
                raise
            outputs.append([_compact(leaf.value) for leaf in output])
            call.add_output(output, is_same)
            return build

        def is_same(index: int) -> bool:
            for output in outputs:
                if not differences.are_equal(outputs[0][index], output[index]):
                    return False
                output[index] = outputs[0][index]
            return True

        outputs: list[list[Any]] = []
        with ranks.compared(call), _recording(recorder, self.size is None) as each_chunk:
            while span := call.next_chunk():
                with each_chunk():
                    build = run_chunk(slice(*span))
            # It comes last, so that whatever `fn` sets up at its first call sees a real chunk.
            if prober and call.needs_probe:
                prober.run(call, owner, run, leaves, is_same)
            # Making the joined tensor again would take every chunk.
            with keep():
                joined = build(map(_join, zip(*outputs, strict=True), call.is_per_row))
            outputs.clear()
            del build
        self.last = call.finish(prober.modes_of_modules() if prober else None)
        warning = call.warning(_has_bfloat16_weights(owner))
        if warning and not self._has_warned:
            self._has_warned = True
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return joined


def _clip_of(model: Any) -> Any:
    """Hugging Face's CLIP or a relative, if `model` is one or PEFT's wrapper of one."""
    if hasattr(type(model), "get_base_model"):
        model = model.get_base_model()
    is_theirs = any(it.__module__.startswith("transformers.models.") for it in type(model).__mro__)
    has_towers = is_theirs and all(it in getattr(model, "_modules", ()) for it in _TOWERS)
    return model if has_towers and hasattr(model, "logit_scale") else None


@interrupts.contextmanager
def _recording(
    recorder: session.Recorder | None, measures: bool
) -> Iterator[Callable[[], contextlib.AbstractContextManager[object]]]:
    """Gives the context for one chunk. Under a budget, that decides what to drop."""
    if recorder is None:
        yield contextlib.nullcontext
        return
    each_chunk = (
        contextlib.nullcontext if recorder.in_block else functools.partial(region, recorder)
    )
    # The region around them all lets chunks share the tape's copies of small tensors.
    with each_chunk():
        try:
            recorder.begin_chunks(measures)
            yield each_chunk
        finally:
            recorder.end_chunks()


def _arguments(
    fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rows: Rows | None = None
) -> tuple[list[Leaf], list[Builder], dict[str, Builder]]:
    """Only once the batch size is known can a list of samples be told from a list of batches."""
    leaves: list[Leaf] = []
    names = _positional_names(fn, len(args))
    positional = [take_apart(it, [names[at]], at, leaves, rows) for at, it in enumerate(args)]
    keywords = {key: take_apart(it, [key], None, leaves, rows) for key, it in kwargs.items()}
    found = (Rows(it.path, it.shape[0]) for it in leaves if it.shape and it.shape[0] != 1)
    if rows is None and (rows := next(found, None)):
        return _arguments(fn, args, kwargs, rows)
    return leaves, positional, keywords


def _positional_names(fn: Any, count: int) -> list[str]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # It has no signature.
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
        names = [it.name for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"argument {at}" for at in range(len(names), count))]


def _cutter(leaf: Leaf, is_split: bool, size: int | None) -> Callable[[slice], Any]:
    """Tensors are cut into copies: views would all count as changed if `fn` wrote to one."""
    value = leaf.value
    if not is_split:
        return lambda rows: value
    if leaf.shape is None:
        return lambda rows: value[rows]
    if value.layout is not torch.strided:
        return lambda rows: value.index_select(0, torch.arange(len(value))[rows].to(value.device))
    if size is None:
        return lambda rows: value[rows].clone()
    # The gradient of each slice would be as large as the batch.
    pieces = value.split(size)
    return lambda rows: pieces[rows.start // size].clone()


def _compact(value: Any) -> Any:
    """A slice such as `hidden[:, 0]` would hold all of `hidden` until the chunks are joined."""
    with contextlib.suppress(NotImplementedError):  # It has no storage.
        if type(value) is torch.Tensor and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone()
    return value


def _join(parts: tuple[Any, ...], is_per_row: bool) -> Any:
    return torch.cat(parts) if is_per_row else parts[0]


def _has_bfloat16_weights(fn: Any) -> bool:
    weights = fn.parameters() if isinstance(fn, torch.nn.Module) else ()
    return any(it.requires_grad and it.dtype is torch.bfloat16 for it in weights)


@functools.cache
def _hide_from_dynamo() -> None:
    if session.recorder() is not None:
        dynamo.hide(
            *(it.__name__ for it in (differences, probe, ranks, state, trial)),
            __name__,
            take_apart.__module__,
        )
