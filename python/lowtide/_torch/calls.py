"""Lets lowtide see module calls, without hooks, which would be copied and pickled with a model."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from lowtide._torch import C, modes

Around = Callable[[torch.nn.Module, Any], contextlib.AbstractContextManager[object] | None]


class Thread(threading.local):
    # An observed call is running, so the calls that it makes are of no interest.
    is_inside = False


thread = Thread()


@contextlib.contextmanager
def observed(around: Around) -> Iterator[None]:
    """Each module call runs inside `around(module, arguments)`, if that gives a context."""
    base: Any = torch.nn.Module
    original = base.__call__
    is_observed = True

    @functools.wraps(original)
    def __call__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or thread.is_inside or not is_observed:
            return original(module, *args, **kwargs)
        if (context := around(module, (args, kwargs))) is None:
            return original(module, *args, **kwargs)
        with context:
            return original(module, *args, **kwargs)

    base.__call__ = __call__
    try:
        yield
    finally:
        # Compiled modules, and whoever has wrapped it since, keep the wrapper.
        is_observed = False
        if base.__call__ is __call__:
            base.__call__ = original


def is_ordinary() -> bool:
    """Whether this is the user's own run: not a backward, a trace or a `torch.func` transform."""
    return not (
        C._current_graph_task_id() != -1
        or torch.is_inference_mode_enabled()
        or not C._autograd._saved_tensors_hooks_is_enabled()
        or C._are_functorch_transforms_active()
        or C._is_tracing()
        or modes.is_tracing()
    )


def may_need_gradients(module: torch.nn.Module, arguments: Any) -> bool:
    tensors = (it for it in _pytree.tree_leaves(arguments) if isinstance(it, torch.Tensor))
    return any(it.requires_grad for it in module.parameters()) or any(
        it.requires_grad for it in tensors
    )


def hidden_by_compiler(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The modules whose calls cannot be seen, because `module` runs them compiled."""
    if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
        yield from module.modules()
