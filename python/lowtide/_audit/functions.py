"""Tells an audit when a custom autograd Function is called."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowtide._audit import regions, tools
from lowtide._audit.probe import Probe
from lowtide._compat import C
from lowtide._torch import forwards

_EXEMPT_PACKAGES = ("torch", "lowtide")


def announcing(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps the `__init__` of context objects."""

    def __init__(ctx: Any) -> None:
        init(ctx)
        auditor = tools.active()
        if hasattr(ctx, "_forward_cls") and auditor is not None and auditor.is_on_duty:
            forwards.wrap(ctx, functools.partial(_audit, auditor, ctx, torch.is_grad_enabled()))

    return __init__


def _audit(
    auditor: Any, ctx: Any, tracks: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    _enter(auditor, ctx, tracks, args, kwargs)
    if ctx._forward_cls is torch.utils.checkpoint.CheckpointFunction:
        return regions.reentrant_forward(forward, tracks, *args)
    return forward(*args, **kwargs)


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
