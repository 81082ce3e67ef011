"""`checkpoint` and `keep`: regions that are always, or never, recomputed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch
import torch.utils.checkpoint

from lowtide._compat import C, interrupts
from lowtide._engine import session, steps

T = TypeVar("T")

# A replay runs recorded ops, not Python, so it leaves these options nothing to decide.
_IGNORED = (
    "use_reentrant",
    "preserve_rng_state",
    "determinism_check",
    "debug",
    "early_stop",
    "respect_saved_tensors_hooks",
)


@overload
def checkpoint(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
@overload
def checkpoint(**options: Any) -> Callable[[Callable[..., T]], Callable[..., T]]: ...
def checkpoint(*args: Any, **kwargs: Any) -> Any:
    """Calls ``function(*args, **kwargs)`` and recomputes what it saves when backward needs it.

    A replacement for ``torch.utils.checkpoint.checkpoint``, with or without a `Budget`. The
    function runs once: backward replays its recorded ops, so hooks, caches, buffers and random
    numbers behave as in a plain step. PyTorch's options are accepted and ignored, except
    ``context_fn``, which is an error. With no function, it returns a decorator. Where lowtide is
    off, this is PyTorch's non-reentrant checkpoint.
    """
    for option in _IGNORED:
        kwargs.pop(option, None)
    if kwargs.pop("context_fn", None) not in (None, torch.utils.checkpoint.noop_context_fn):
        raise ValueError(
            "lowtide.checkpoint does not take context_fn, because it never runs the function twice"
            "\nhelp: enter a context around the call instead; to keep some results, use "
            "`with lowtide.keep():` inside the function, or let a lowtide.Budget choose"
        )
    if not args and "function" in kwargs:
        args = (kwargs.pop("function"),)
    if not args and not kwargs:
        return _decorate
    if not args or not callable(args[0]):
        found = type(args[0]).__name__ if args else f"only the keywords {', '.join(kwargs)}"
        raise TypeError(
            f"lowtide.checkpoint needs a function first, but got {found}\n"
            "help: write lowtide.checkpoint(block, x), not lowtide.checkpoint(block(x))"
        )
    function, *rest = args
    if not torch.is_grad_enabled():
        return function(*rest, **kwargs)
    if torch.compiler.is_compiling() or (recorder := session.recorder()) is None:
        return _stock(function, *rest, **kwargs)
    with steps.as_outermost_call(function), region(recorder):
        return function(*rest, **kwargs)


def _stock(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # `torch.func` turns saved-tensor hooks off, and PyTorch's checkpoint raises without them.
    has_hooks = getattr(C._autograd, "_saved_tensors_hooks_is_enabled", None)
    if not torch.compiler.is_compiling() and has_hooks and not has_hooks():
        return function(*args, **kwargs)
    if "function" in kwargs:
        function = functools.partial(function, function=kwargs.pop("function"))
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


@interrupts.contextmanager
def region(recorder: session.Recorder) -> Iterator[None]:
    """What is made and saved inside is dropped at the end."""
    with recorder.recording(shadow_hooks=True):
        recorder.begin_region()
        try:
            yield
        finally:
            recorder.end_region()


def _decorate(function: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> T:
        return checkpoint(functools.partial(function, *args, **kwargs))

    return checkpointed


@contextlib.contextmanager
def keep() -> Iterator[None]:
    """Marks a region whose ops never run again: what they make is kept while it is needed.

    Use it, as a context manager or a decorator, around kernels that are not deterministic or
    that write through raw pointers.
    """
    recorder = None if torch.compiler.is_compiling() else session.recorder()
    if recorder is None:
        yield
        return
    try:
        recorder.set_keeping(True)
        yield
    finally:
        recorder.set_keeping(False)
