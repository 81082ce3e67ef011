"""Gives a custom Function back the very objects that it saved, as a plain step does.

Autograd wraps whatever has passed through saved-tensor hooks in a new tensor. A backward that sets
`weight.grad`, or reads `weight.main_grad`, would then silently work on a stranger.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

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
        # Weak, because a saved result refers to its own context.
        originals = {
            index: (weakref.ref(tensor), vars(tensor))
            for index, tensor in enumerate(tensors)
            if isinstance(tensor, torch.Tensor) and _has_identity(tensor)
        }
        if originals and not hasattr(ctx, "_lowtide_originals"):
            context: type = type(ctx)
            ctx.__class__ = _restoring(context)
        if hasattr(ctx, "_lowtide_originals"):
            ctx._lowtide_originals = originals

    return save_for_backward


def _has_identity(tensor: torch.Tensor) -> bool:
    is_special = type(tensor) is not torch.Tensor or bool(vars(tensor))
    return is_special or (tensor.is_leaf and tensor.requires_grad)


def _saved_tensors(ctx: Any) -> tuple[Any, ...]:
    tensors = list(C._FunctionBase.saved_tensors.__get__(ctx))
    for index, (reference, attributes) in ctx._lowtide_originals.items():
        if (original := reference()) is not None:
            tensors[index] = original
        else:
            vars(tensors[index]).update(attributes)
    return tuple(tensors)


@functools.lru_cache(maxsize=1024)
def _restoring(context: type) -> type:
    members = {"saved_tensors": property(_saved_tensors), "_lowtide_originals": None}
    return type(context.__name__, (context,), {**members, "__module__": context.__module__})
