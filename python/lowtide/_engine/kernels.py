"""Hands each call of a custom Function to the tape, which may record its forward as one op."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.autograd.function import FunctionCtx

from lowtide._engine import calls
from lowtide._torch import describe, forwards, modes

# Their Functions wrap an op, a compiled graph or the user's own modules.
_EXEMPT = ("torch.", "lowtide._torch.")


def announcing(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps the `__init__` of context objects."""

    def __init__(ctx: Any) -> None:
        init(ctx)
        function = getattr(ctx, "_forward_cls", None)
        if function is None or str(function.__module__).startswith(_EXEMPT):
            return
        if modes.active() is not None and calls.is_ordinary():
            forwards.wrap(ctx, functools.partial(_call, ctx), is_innermost=True)

    return __init__


def _call(ctx: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or (recorder := modes.active()) is None:
        return forward(*args, **kwargs)
    # With `setup_context`, forward is not given the context.
    takes_ctx = bool(args) and args[0] is ctx
    call = Forward(forward, ctx, takes_ctx)
    try:
        return recorder.call_function(call, args[takes_ctx:])[0]
    finally:
        # The tape may keep the call, and the context holds the tape's handles.
        call.ctx = None


class _Context(FunctionCtx):
    """What a replay has in place of the real context, which it must not change."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad


@dataclass
class _Operator:
    description: describe.OpDescription


class Forward:
    """One call. As its operator's last argument, it lives for as long as it can be replayed."""

    def __init__(self, function: Callable[..., Any], ctx: Any, takes_ctx: bool) -> None:
        self.function, self.ctx, self._takes_ctx = function, ctx, takes_ctx
        self.name = f"{ctx._forward_cls.__name__}.forward"
        self._needs_input_grad = ctx.needs_input_grad
        self.needs_grad = any(self._needs_input_grad)
        self.identity = ctx._autograd_function_id, id(getattr(function, "__func__", function))

    def run(self, *args: Any) -> tuple[Any, Any]:
        """What `forward` returns, and what it saves. Only the first run has the real context."""
        ctx, self.ctx = self.ctx or _Context(self._needs_input_grad), None
        outputs = self.function(ctx, *args) if self._takes_ctx else self.function(*args)
        return outputs, getattr(ctx, "to_save", None)

    def operator(self, writes: tuple[bool, ...]) -> _Operator:
        return _operator(self.name, writes)

    def unrecorded(self) -> contextlib.AbstractContextManager[None]:
        return modes.suspended(modes.active())


@functools.cache
def _operator(name: str, writes: tuple[bool, ...]) -> _Operator:
    description = describe.OpDescription(
        full_name=name,
        run=_run,
        namespace="function",
        name=name,
        arguments=[("", is_written, False) for is_written in writes],
    )
    return _Operator(description)


def _run(*arguments: Any) -> Any:
    *args, call = arguments
    return call.run(*args)
