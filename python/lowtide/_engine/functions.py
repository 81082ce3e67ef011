"""Gives a custom Function back the very objects that it saved, as a plain step does.

Autograd wraps whatever has passed through saved-tensor hooks in a new tensor. A backward that sets
`weight.grad`, or reads `weight.main_grad`, would then silently work on a stranger.
"""

import functools
from collections.abc import Callable
from typing import Any

from lowtide import _native
from lowtide._compat import C
from lowtide._torch import modes


def remembering_originals(save: Callable[..., None]) -> Callable[..., None]:
    """Wraps `FunctionCtx.save_for_backward`."""

    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        save(ctx, *tensors)
        if not isinstance(ctx, C._FunctionBase) or not modes.hooks_are_ours():
            return
        _native.announce_saving(ctx._sequence_nr(), tensors)
        if not hasattr(ctx, "_lowtide_restores"):
            context: type = type(ctx)
            ctx.__class__ = _restoring(context)

    return save_for_backward


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    # These come first, since a Function may ask for its tensors to be cleared on access.
    handles = [getattr(it, "data", None) for it in ctx._raw_saved_tensors]
    tensors: tuple[Any, ...] = C._FunctionBase.saved_tensors.__get__(ctx)
    if len(handles) != len(tensors):
        return tensors  # `jvp` runs before anything is saved for backward.
    return tuple(
        handle.as_original(tensor) if isinstance(handle, _native.Handle) else tensor
        for handle, tensor in zip(handles, tensors, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def _restoring(context: type) -> type:
    members = {"saved_tensors": property(_saved_tensors), "_lowtide_restores": True}
    return type(context.__name__, (context,), {**members, "__module__": context.__module__})
