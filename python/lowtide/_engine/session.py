"""Switches one thread's recorder on and off."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Self

from lowtide import _native
from lowtide._compat import C, fallback, interrupts, patches, table
from lowtide._engine import (
    backward,
    compiled,
    failures,
    functions,
    hooks,
    kernels,
    optimizers,
    parallel,
    pointers,
    refusals,
)
from lowtide._errors import BudgetError
from lowtide._torch import (
    bindings,
    describe,
    devices,
    dispatcher,
    dynamo,
    forwards,
    modes,
    python_code,
    rehearsal,
)


class Recorder(_native.Recorder, modes.Mode):
    """A thread's tape, as a dispatch mode. `__torch_dispatch__` is the Rust method."""

    is_passive = True

    def __new__(cls) -> Self:
        return super().__new__(cls, failures.after_op)

    def __init__(self) -> None:
        modes.Mode.__init__(self)
        # The device of the open block.
        self.device: devices.Device | None = None
        self.in_block = False
        # An outermost module call of an unmarked step is running.
        self.is_in_call = False
        # Set while a step is open that ends with its backward. It is given any exception.
        self.after_backward: Callable[[BaseException | None], None] | None = None

    @interrupts.contextmanager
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

    @interrupts.contextmanager
    def recording(self, shadow_hooks: bool) -> Iterator[None]:
        """Records ops and takes saved tensors.

        Saved-tensor hooks that the user has installed stay in charge, unless `shadow_hooks`.
        """
        with contextlib.ExitStack() as stack:
            if modes.active() is not self:
                stack.enter_context(self._patched())
                stack.enter_context(self)
            has_hooks = C._autograd._top_saved_tensors_default_hooks(False) is not None
            if C._autograd._saved_tensors_hooks_is_enabled() and (shadow_hooks or not has_hooks):
                stack.enter_context(modes.hooks_of(self))
            yield

    @interrupts.contextmanager
    def recording_beneath(self, floor: int) -> Iterator[None]:
        """Like `recording`, for a step that does not nest with the user's `with` blocks."""
        with self._patched(), modes.beneath(self, floor):
            yield

    @interrupts.contextmanager
    def _patched(self) -> Iterator[None]:
        devices.note_usual_settings()
        _native.break_cycles()
        with contextlib.ExitStack() as stack:
            stack.callback(_native.break_cycles)
            stack.enter_context(patches.installed(table.ENGINE))
            stack.callback(forwards.restore_all)
            if fallback.works(table.UPDATE):
                stack.enter_context(patches.installed(table.UPDATE))
            if fallback.works(table.COMPILE):
                stack.enter_context(patches.installed(table.COMPILE))
            if "torch.distributed.fsdp" in sys.modules:
                if fallback.works(table.FSDP):
                    stack.enter_context(patches.installed(table.FSDP))
                else:
                    # Nothing is safe to replay across units that cannot be fenced.
                    self.set_keeping(True)
                    stack.callback(self.set_keeping, False)
            yield


_threads = threading.local()


def is_in_block() -> bool:
    """Unlike `recorder`, it never runs the self-test, so it may be asked inside an op."""
    current: Recorder | None = getattr(_threads, "recorder", None)
    return current is not None and not current.is_broken and current.in_block


def recorder() -> Recorder | None:
    """This thread's recorder, or `None` if lowtide is off."""
    if is_disabled() or not _is_supported():
        return None
    current: Recorder | None = getattr(_threads, "recorder", None)
    if current is None or current.is_broken:
        current = _threads.recorder = Recorder()
    current.set_force_replay(_is_set("LOWTIDE_FORCE_REPLAY"))
    return current


def close(block: contextlib.ExitStack, error: BaseException | None) -> None:
    """Ends a step's block, after `error` if there was one."""
    try:
        if error is None:
            block.close()
        else:
            block.__exit__(type(error), error, error.__traceback__)
    except BudgetError as verdict:
        # The stack's own frame holds it, and that cycle would keep the failed step's tensors.
        traceback.clear_frames(verdict.__traceback__)
        raise


def is_disabled() -> bool:
    return _is_set("LOWTIDE_DISABLE")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


@functools.cache
def _is_supported() -> bool:
    if not bindings.bind():
        return False
    dispatcher.hide(Recorder)
    dispatcher.bypass(Recorder)
    wrappers = (compiled, dispatcher, functions, hooks, kernels, optimizers, parallel, pointers)
    helpers = (backward, describe, devices, forwards, patches, python_code, rehearsal)
    dynamo.hide(__name__, *(it.__name__ for it in (*wrappers, *helpers, failures, refusals)))
    return True
