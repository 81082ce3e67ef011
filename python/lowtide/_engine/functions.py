"""Gives a custom Function back the very objects that it saved, as a plain step does.

Autograd wraps whatever has passed through saved-tensor hooks in a new tensor. A backward that sets
`weight.grad`, or reads `weight.main_grad`, would then silently work on a stranger.
"""

from collections.abc import Callable
from typing import Any

from lowtide import _native
from lowtide._compat import C
from lowtide._torch import modes


def remembering_originals(save: Callable[..., None]) -> Callable[..., None]:
    """Wraps `FunctionCtx.save_for_backward`."""

    def save_for_backward(ctx: Any, *tensors: Any) -> None:
        save(ctx, *tensors)
        # Autograd saves them after the forward, and by then recording may have resumed.
        may_be_ours = modes.hooks_are_ours() or modes.is_standing_by()
        if not isinstance(ctx, C._FunctionBase) or not may_be_ours:
            return
        _native.announce_saving(ctx._sequence_nr(), tensors)
        ctx.__class__ = _restoring(type(ctx))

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


def _restoring(context: Any) -> Any:
    # A cache of ours would keep the Function alive, and with it any compiled graph.
    if "_lowtide_restoring" not in vars(context):
        members = {"saved_tensors": property(_saved_tensors), "__module__": context.__module__}
        restoring: Any = type(context.__name__, (context,), members)
        context._lowtide_restoring = restoring._lowtide_restoring = restoring
    return context._lowtide_restoring
