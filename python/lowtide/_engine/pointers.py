"""Tells the tape of raw pointers: whoever has one can write without the dispatcher's knowledge."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from lowtide._compat import C
from lowtide._torch import modes


def exposing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def expose(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (recorder := modes.active()) is not None:
            with contextlib.suppress(RuntimeError), C.DisableTorchFunction():  # It has no storage.
                recorder.expose(self.untyped_storage() if isinstance(self, torch.Tensor) else self)
        return method(self, *args, **kwargs)

    return expose
