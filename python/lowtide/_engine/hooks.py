"""Makes way for code that refuses to run under saved-tensor hooks, if they are only lowtide's."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowtide import _native
from lowtide._torch import modes


def lifting(disable: Callable[..., None]) -> Callable[..., None]:
    """`torch.func` disables hooks, in compiled graphs too, and raises if it finds any."""

    @functools.wraps(disable)
    def lift(*args: Any, **kwargs: Any) -> None:
        modes.lift_hooks()
        disable(*args, **kwargs)

    return lift


def lowering(enable: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(enable)
    def lower() -> None:
        enable()
        modes.lower_hooks()

    return lower


def handing_over(register: Callable[..., None]) -> Callable[..., None]:
    """A saved tensor takes only one pair of hooks, so ours pass it on to the user's."""

    @functools.wraps(register)
    def register_hooks(saved: Any, pack: Callable[[Any], Any], unpack: Any) -> None:
        handle = saved.data
        if not isinstance(handle, _native.Handle) or handle.is_handed_over:
            return register(saved, pack, unpack)
        with torch.no_grad():
            return handle.hand_over(pack(handle.unpack()), unpack)

    return register_hooks
