"""Puts wrappers around the `forward` of one call of a custom Function.

`Function.apply` cannot be wrapped, because programs bind it when they are imported. But every call
first makes a context object and then looks up `forward`, so that is replaced for the one call.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lowtide._compat import interrupts

# It is given the `forward` that it wraps, and then the arguments.
Wrapper = Callable[..., Any]
_INHERITED = object()


@dataclass
class _Replacement:
    # What the class itself had.
    own: object
    ctx: weakref.ref[Any]
    thread: int = field(default_factory=threading.get_ident)
    # Innermost first.
    wrappers: list[Wrapper] = field(default_factory=list)


_replaced: dict[type, _Replacement] = {}
_lock = threading.RLock()


@interrupts.uninterrupted
def wrap(ctx: Any, wrapper: Wrapper, is_innermost: bool = False) -> None:
    """Comes while `ctx` is being made. Should two threads call one Function at the same moment,
    one of them may go unwrapped."""
    function = ctx._forward_cls
    with _lock:
        if (replacement := _replaced.get(function)) is None or replacement.ctx() is not ctx:
            _restore(function)
            replacement = _Replacement(vars(function).get("forward", _INHERITED), weakref.ref(ctx))
            _replaced[function] = replacement
            # A parent's may be replaced for another thread just now.
            forward = _unwrapped(function.forward)
            function.forward = staticmethod(_wrapped(function, forward, replacement))
    replacement.wrappers.insert(0 if is_innermost else len(replacement.wrappers), wrapper)


def _unwrapped(forward: Any) -> Any:
    is_ours = getattr(forward, "__globals__", None) is globals()
    return forward.__wrapped__ if is_ours else forward


def _wrapped(function: type, forward: Callable[..., Any], replacement: _Replacement) -> Any:
    @functools.wraps(forward)
    def wrapped_forward(*args: Any, **kwargs: Any) -> Any:
        call = forward
        if threading.get_ident() == replacement.thread:
            _restore(function)
            for wrapper in replacement.wrappers:
                call = functools.partial(wrapper, call)
        return call(*args, **kwargs)

    return wrapped_forward


def restore_all() -> None:
    """A call may have failed between making its context and looking up `forward`."""
    for function, replacement in list(_replaced.items()):
        if replacement.thread == threading.get_ident():
            _restore(function)


@interrupts.uninterrupted
def _restore(function: Any) -> None:
    with _lock:
        if (replacement := _replaced.pop(function, None)) is None:
            return
        if replacement.own is _INHERITED:
            del function.forward
        else:
            function.forward = replacement.own
