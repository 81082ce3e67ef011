"""Opens and closes a budget's block around steps that the user's code does not mark.

A step opens at an outermost module call with gradients on, and ends with its backward. In between,
the recorder stays on, beneath whatever modes and hooks the user enters and leaves.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import torch

from lowtide._torch import calls, compiled, fallback, modes, session

# Opens a block, which the stack's callbacks close, or declines to.
Opener = Callable[[session.Recorder], contextlib.ExitStack | None]


class Attachment:
    """The handle that `Budget.attach` returns. As a context manager, it removes itself on exit."""

    def __init__(self, opener: Opener, model: torch.nn.Module | None) -> None:
        self._opener = opener
        # With no model, it covers every module.
        self._model = None if model is None else weakref.ref(model)
        self._members: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._strangers: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        with _lock:
            if not _attachments and not session.is_disabled():
                with fallback.optional("Budget.attach"), compiled.untraced():
                    calls.is_ordinary()  # Fails now if it ever would.
                    compiled.hide_from_dynamo(__name__, calls.__name__)
                    _observing.enter_context(calls.observed(_around))
            _attachments.insert(0, self)

    def remove(self) -> None:
        """Stops budgeting the model. Removing twice does nothing."""
        with _lock:
            if self in _attachments:
                _attachments.remove(self)
            if not _attachments:
                _observing.close()
        if _thread.step is not None and _thread.step.attachment is self:
            end_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.remove()

    def _covers(self, module: torch.nn.Module) -> bool:
        if self._model is None or (model := self._model()) is module or module in self._members:
            return True
        if model is None:
            return False
        # Lightning calls the parts of a model, and adapters may be added to it at any time.
        if module in self._strangers:
            self._strangers.discard(module)
        else:
            self._members.update(model.modules())
            # Its layers are called next, and each would otherwise walk all of the model again.
            self._strangers.update(it for it in module.modules() if it is not module)
        return any(it in self._members for it in (module, *calls.hidden_by_compiler(module)))


@dataclass
class _Step:
    attachment: Attachment
    recorder: session.Recorder
    block: contextlib.ExitStack


class _Thread(threading.local):
    step: _Step | None = None


_thread = _Thread()
_lock = threading.RLock()
# Newest first.
_attachments: list[Attachment] = []
_observing = contextlib.ExitStack()


def end_step(error: BaseException | None = None) -> None:
    """Closes this thread's open step, if it has one."""
    step = _thread.step
    if step is not None and modes.active() is step.recorder:
        _thread.step = step.recorder.after_backward = None
        step.block.__exit__(None if error is None else type(error), error, None)


def as_outermost_call(function: object) -> contextlib.AbstractContextManager[object]:
    """For a checkpoint or a chunked call: a step cannot open inside one, so it opens around it."""
    if not _attachments or calls.thread.is_inside:
        return contextlib.nullcontext()
    module = function if isinstance(function, torch.nn.Module) else None
    return _around(module, None) or contextlib.nullcontext()


def _around(
    module: torch.nn.Module | None, arguments: Any
) -> contextlib.AbstractContextManager[None] | None:
    if _thread.step is None and not torch.is_grad_enabled():
        return None
    with compiled.untraced():
        if not calls.is_ordinary():
            return None
        if _thread.step is not None and not _thread.step.recorder.expects_backward():
            end_step()
        if _thread.step is None and torch.is_grad_enabled() and modes.active() is None:
            _begin_step(module, arguments)
        return None if _thread.step is None else _outermost(_thread.step)


def _begin_step(module: torch.nn.Module | None, arguments: Any) -> None:
    covering = [it for it in _attachments if module is not None and it._covers(module)]
    # There is no telling what a checkpoint or a chunked function will call.
    attachment = next(iter(covering or (_attachments if arguments is None else ())), None)
    if attachment is None or (recorder := session.recorder()) is None or recorder.in_block:
        return
    is_trained = module is None or arguments is None or calls.may_need_gradients(module, arguments)
    if is_trained and (block := attachment._opener(recorder)) is not None:
        _thread.step = _Step(attachment, recorder, block)
        recorder.after_backward = _after_backward


@contextlib.contextmanager
def _outermost(step: _Step) -> Iterator[None]:
    calls.thread.is_inside = True
    try:
        yield
    except BaseException as error:
        end_step(error)
        raise
    finally:
        calls.thread.is_inside = False
    if step.recorder.call_returned():
        end_step()


def _after_backward(error: BaseException | None) -> None:
    if _thread.step is None or calls.thread.is_inside or not calls.is_ordinary():
        return
    if error is not None or _thread.step.recorder.is_step_over():
        end_step(error)
