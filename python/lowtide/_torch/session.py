"""Switches one thread's recorder on and off."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowtide import _native
from lowtide._torch import (
    C,
    bindings,
    compiled,
    devices,
    dispatcher,
    functions,
    modes,
    parallel,
    patches,
    selftest,
    sharing,
)


class Recorder(_native.Recorder, TorchDispatchMode):
    """A thread's tape, as a dispatch mode. `__torch_dispatch__` is the Rust method."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        # The device of the open block.
        self.device: devices.Device | None = None
        self.in_block = False
        # Set while a step is open that ends with its backward. It is given any exception.
        self.after_backward: Callable[[BaseException | None], None] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise `torch.compile` silently runs eagerly under the mode.
        return True

    @contextlib.contextmanager
    def only_block(self) -> Iterator[None]:
        if self.in_block:
            raise RuntimeError(
                "a Budget is already open on this thread\n"
                "help: budgets do not nest; put the whole step inside one `with budget:`"
            )
        self.in_block = True
        try:
            yield
        finally:
            self.in_block, self.device = False, None

    @contextlib.contextmanager
    def recording(self, shadow_hooks: bool) -> Iterator[None]:
        """Records ops and takes saved tensors.

        Saved-tensor hooks that the user has installed stay in charge, unless `shadow_hooks`.
        """
        with contextlib.ExitStack() as stack:
            if modes.active() is not self:
                stack.enter_context(patches.installed())
                stack.enter_context(self)
                stack.enter_context(self._minding_shards())
            has_hooks = C._autograd._top_saved_tensors_default_hooks(False) is not None
            if C._autograd._saved_tensors_hooks_is_enabled() and (shadow_hooks or not has_hooks):
                stack.enter_context(modes.hooks_of(self))
            yield

    @contextlib.contextmanager
    def recording_beneath(self, floor: int) -> Iterator[None]:
        """Like `recording`, for a step that does not nest with the user's `with` blocks."""
        with patches.installed(), modes.beneath(self, floor), self._minding_shards():
            yield

    @contextlib.contextmanager
    def _minding_shards(self) -> Iterator[None]:
        """If FSDP2's units cannot be fenced, nothing is safe to replay."""
        if parallel.sharding_wrappers() is not None:
            yield
            return
        self.set_keeping(True)
        try:
            yield
        finally:
            self.set_keeping(False)


_threads = threading.local()


def recorder() -> Recorder | None:
    """This thread's recorder, or `None` if lowtide is off."""
    if is_disabled() or not _is_supported():
        return None
    current: Recorder | None = getattr(_threads, "recorder", None)
    if current is None or current.is_broken:
        current = _threads.recorder = Recorder()
    current.set_force_replay(_is_set("LOWTIDE_FORCE_REPLAY"))
    return current


def is_disabled() -> bool:
    return _is_set("LOWTIDE_DISABLE")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


@functools.cache
def _is_supported() -> bool:
    try:
        table = bindings.Bindings()
        selftest.run(table)
        dispatcher.hide(Recorder)
        runs_in_forward = (compiled, dispatcher, functions, modes, parallel, patches, sharing)
        compiled.hide_from_dynamo(__name__, *(it.__name__ for it in runs_in_forward))
    except (AttributeError, RuntimeError, TypeError, selftest.Surprise) as error:
        warnings.warn(
            f"lowtide does not work with PyTorch {torch.__version__} ({error}), so it keeps every "
            "tensor and saves no memory. Install PyTorch 2.11 to 2.16, or a newer lowtide.",
            RuntimeWarning,
            stacklevel=4,
        )
        return False
    _native.bind(table)
    return True
