"""Tells an audit when a custom autograd Function is called.

`Function.apply` cannot be wrapped, because programs bind it when they are imported. But every call
first makes a context object and then looks up `forward`, so that is replaced for the one call.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from lowtide._audit import regions, tools
from lowtide._audit.probe import Probe
from lowtide._compat import C, interrupts

_EXEMPT_PACKAGES = ("torch", "lowtide")
_INHERITED = object()

# The classes whose `forward` is replaced just now, with what they had and the thread that did it.
_replaced: dict[type, tuple[Any, int]] = {}


def announcing(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps the `__init__` of context objects."""

    def __init__(self: Any) -> None:
        init(self)
        _on_new_context(self)

    return __init__


def restore_all() -> None:
    """A call may have failed between making its context and looking up `forward`."""
    for function, (_, thread) in list(_replaced.items()):
        if thread == threading.get_ident():
            _restore(function)


@interrupts.uninterrupted
def _restore(function: Any) -> None:
    own, _ = _replaced.pop(function, (None, 0))
    if own is _INHERITED:
        del function.forward
    elif own is not None:
        function.forward = own


def _on_new_context(self: Any) -> None:
    function = getattr(self, "_forward_cls", None)
    auditor = tools.active()
    if function is None or auditor is None or not auditor.is_on_duty:
        return
    _restore(function)
    forward, tracks, thread = function.forward, torch.is_grad_enabled(), threading.get_ident()

    @functools.wraps(forward)
    def audited_forward(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return forward(*args, **kwargs)
        _restore(function)
        _enter(auditor, self, tracks, args, kwargs)
        if function is torch.utils.checkpoint.CheckpointFunction:
            return regions.reentrant_forward(forward, tracks, *args)
        return forward(*args, **kwargs)

    _replaced[function] = vars(function).get("forward", _INHERITED), thread
    function.forward = staticmethod(audited_forward)


def _enter(auditor: Any, ctx: Any, tracks: bool, args: Any, kwargs: dict[str, Any]) -> None:
    function = ctx._forward_cls
    if function.__module__.startswith("torch._functorch._aot_autograd"):
        auditor.enter_compiled()
        return
    is_checked = (
        tracks
        and any(ctx.needs_input_grad)
        and function.__module__.partition(".")[0] not in _EXEMPT_PACKAGES
        and not C._are_functorch_transforms_active()
    )
    # With `setup_context`, forward is not given the context.
    inputs = args[1:] if args and args[0] is ctx else args
    probe = Probe(function, inputs, kwargs) if is_checked else None
    auditor.enter_function(function.__name__, probe)
