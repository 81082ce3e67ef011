"""Makes PyTorch's Python treat the meta device as a GPU, on a thread that is estimating."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

from lowtide._compat import C, may_hook, patches
from lowtide._estimate.kernels import Kernels, current

Function = Callable[..., Any]


def _wrapper(pretend: Function) -> Callable[[Function], Function]:
    """On that thread, calls go to `pretend`, after the estimate's kernels and the real function."""

    @functools.wraps(pretend)
    def wrap(real: Function) -> Function:
        @functools.wraps(real)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            if (kernels := current()) is None:
                return real(*args, **kwargs)
            return pretend(kernels, real, *args, **kwargs)

        return replacement

    return wrap


def _answering(answer: object) -> Callable[[Function], Function]:
    return _wrapper(lambda *args, **kwargs: answer)


def _as_cuda(device_type: Any) -> Any:
    return "cuda" if device_type == "meta" else device_type


yes, no, nothing = _answering(True), _answering(False), _answering(None)


@_wrapper
def swapping(kernels: Kernels, real: Function) -> Any:
    return kernels.is_involved or real()


@_wrapper
def not_waiting(kernels: Kernels, real: Function, *args: Any, **kwargs: Any) -> Any:
    return None if kernels.is_involved else real(*args, **kwargs)


@_wrapper
def taking_meta(kernels: Kernels, real: Function, *args: Any, **kwargs: Any) -> Any:
    return real(*map(_as_cuda, args), **_pytree.tree_map(_as_cuda, kwargs))


@_wrapper
def naming_cuda(kernels: Kernels, real: Function, *args: Any) -> Any:
    return _as_cuda(real(*args))


@_wrapper
def listing_meta(kernels: Kernels, real: Function) -> list[str]:
    return [*real(), "meta"]


@_wrapper
def clearing_casts(kernels: Kernels, real: Function) -> None:
    real()
    kernels.casts.clear()


@_wrapper
def ending_backward(kernels: Kernels, real: Function, *args: Any, **kwargs: Any) -> Any:
    result = real(*args, **kwargs)
    if C._current_graph_task_id() == -1:
        kernels.emulator.end_backward()
    return result


@_wrapper
def noting_limit(kernels: Kernels, real: Function, budget: Any, *args: Any, **kwargs: Any) -> Any:
    kernels.emulator.note_budget(budget._state)
    if not may_hook():
        kernels.emulator.doubt_budget("LOWTIDE_NO_HOOK turns tiling and most offloading off.")
    return real(budget, *args, **kwargs)


@_wrapper
def noting_compiled(kernels: Kernels, real: Function, callback: Any) -> Any:
    if callback and kernels.is_involved:
        kernels.emulator.doubt_budget(
            "Compiled code ran eagerly here, but a budget recomputes a compiled graph whole or not "
            "at all, and tiles nothing in it."
        )
    return real(callback)


@_wrapper
def holding(kernels: Kernels, real: Function, *args: Any, **kwargs: Any) -> Any:
    kernels.emulator.hold(result := real(*args, **kwargs))
    return result


@_wrapper
def exposing(kernels: Kernels, real: Function, tensor: torch.Tensor) -> Any:
    with C.DisableTorchFunction():
        kernels.emulator.hold(tensor)
    return real(tensor)


@_wrapper
def formatting(kernels: Kernels, real: Function, tensor: torch.Tensor, spec: str) -> Any:
    is_number = tensor.is_meta and tensor.dim() == 0
    return format(tensor.item(), spec) if is_number else real(tensor, spec)


class EagerStance:
    """Stands in for the stance of `torch.compile`, which is one for the whole process."""

    def __init__(self, real: object) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        is_ours = name == "stance" and (kernels := current()) is not None and kernels.is_involved
        return "force_eager" if is_ours else getattr(self._real, name)


def naming_state(hooks: Any) -> patches.WithHook:
    return patches.WithHook(hooks, _after_update)


def _after_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if (kernels := current()) is not None:
        kernels.emulator.inspect(optimizer)
