"""Catches an allocator's refusal in a step or in the update after it, and has it explained.

In a step it becomes a `BudgetError`. That promises untouched weights, so in an update PyTorch's own
error stands, with lowtide's message.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lowtide import _native
from lowtide._compat import C, patches, table
from lowtide._engine import refusals
from lowtide._errors import BudgetError
from lowtide._torch import devices


@dataclass
class _Block:
    recorder: Any
    state: "weakref.ref[_native.BudgetState]"
    device: devices.Device
    # Its budget marks the steps itself, and so covers the optimizer's between them.
    is_attached: Callable[[], bool] = bool


class _Thread(threading.local):
    latest: _Block | None = None


_thread = _Thread()


def follow(recorder: Any, state: _native.BudgetState, device: devices.Device) -> None:
    """A block has opened on this thread."""
    before, _thread.latest = _thread.latest, _Block(recorder, weakref.ref(state), device)
    if before is not None and before.state() is state:
        _thread.latest.is_attached = before.is_attached
    if isinstance(device, devices.Cuda):
        refusals.watch_nodes()


def latest() -> _Block | None:
    return _thread.latest


def tell_of_offloading(state: _native.BudgetState) -> None:
    if notice := state.take_notice():
        with contextlib.suppress(OSError, ValueError):  # The script has closed the stream.
            sys.stderr.write(f"{notice}\n")


def close(
    recorder: Any, state: _native.BudgetState, error: BaseException | None, is_marked: bool
) -> str | None:
    """Closes the block after `error`, if there was one. Returns a warning if one is due."""
    tell_of_offloading(state)
    refusal = refusals.read(error, recorder.device)
    is_update = refusal and refusal.optimizer is not None and not refusal.has_closure
    try:
        warning: str | None = recorder.exit(
            state, error is not None, None if is_update else refusal, is_marked
        )
    except BudgetError as verdict:
        state.note_failure(str(verdict))
        raise
    if error is not None and refusal is not None:
        _reword(error, _explain_update(refusal))
    elif isinstance(error, BudgetError):
        state.note_failure(str(error))
    return warning


def after_op(error: BaseException) -> BudgetError | None:
    """Nothing else sees an error between the module calls of an unmarked step, as in its loss."""
    block = _thread.latest
    if block is None or not block.recorder.after_backward or block.recorder.is_in_call:
        return None
    refusal = refusals.read(error, block.device) if C._current_graph_task_id() == -1 else None
    if refusal is None or (refusal.optimizer is not None and not refusal.has_closure):
        return None
    try:
        block.recorder.interrupt(refusal)
    except BudgetError as verdict:
        if state := block.state():
            state.note_failure(str(verdict))
        return verdict.with_traceback(None)
    return None


def explaining(leave: Callable[..., Any]) -> Callable[..., Any]:
    """Every optimizer steps inside a `record_function`, whose exit is shown any exception."""

    @functools.wraps(leave)
    def __exit__(self: Any, kind: Any, error: Any, traceback: Any) -> Any:
        if error is not None and self.name.startswith("Optimizer.step#"):
            _after_optimizer(error)
        return leave(self, kind, error, traceback)

    return __exit__


def _after_optimizer(error: BaseException) -> None:
    block = _thread.latest
    if block is None or not patches.is_installed(table.ATTACH) or C._current_graph_task_id() != -1:
        return
    # A `with budget:` block will see to it.
    is_marked = block.recorder.in_block and not block.recorder.after_backward
    if not is_marked and (refusal := refusals.read(error, block.device)):
        _reword(error, _explain_update(refusal))


def summarize(error: BaseException | None) -> None:
    """Puts the refusal that ended a script into its summary, if nothing has explained it yet."""
    if _thread.latest and (refusal := refusals.read(error, _thread.latest.device)):
        _explain_update(refusal)


def _explain_update(refusal: refusals.Refusal) -> str | None:
    block = _thread.latest
    if block is None or (state := block.state()) is None or block.recorder.is_broken:
        return None
    in_use, _ = block.device.meter()()
    message: str | None = block.recorder.explain_update(state, refusal, in_use, refusal.temporaries)
    state.note_failure(message or "")
    return message


def _reword(error: BaseException, message: str | None) -> None:
    if message is not None:
        vars(error)["allocator_message"] = str(error)
        error.args = (message,)
