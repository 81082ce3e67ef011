"""Opens and closes a budget's block around steps that the user's code does not mark.

A step opens at an outermost module call with gradients on, and ends with its backward. In between,
the recorder stays on, beneath whatever modes and hooks the user enters and leaves.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import torch

from lowtide import _native
from lowtide._compat import fallback, interrupts, patches, table
from lowtide._engine import calls, failures, session
from lowtide._torch import dynamo, modes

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

    @interrupts.uninterrupted
    def _start(self) -> None:
        with _lock:
            if not _attachments and not session.is_disabled() and _can_attach():
                _observing.enter_context(patches.installed(table.ATTACH))
                if fallback.works(table.UPDATE):
                    _observing.enter_context(patches.installed(table.UPDATE))
            _attachments.insert(0, self)

    @interrupts.uninterrupted
    def remove(self) -> None:
        """Stops budgeting the model. Removing twice does nothing."""
        with _lock:
            if self in _attachments:
                _attachments.remove(self)
            if not _attachments:
                _observing.close()
        if _thread.step is not None and _thread.step.attachment is self:
            end_step()

    @interrupts.uninterrupted
    def __enter__(self) -> Self:
        return self

    @interrupts.uninterrupted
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
    # An outermost call is running, so the calls that it makes are of no interest.
    is_inside = False


_thread = _Thread()
_lock = threading.RLock()
# Newest first.
_attachments: list[Attachment] = []
_observing = contextlib.ExitStack()


def attach(opener: Opener, model: torch.nn.Module | None) -> Attachment:
    attachment = Attachment(opener, model)
    try:
        attachment._start()
    except BaseException:
        # An interrupt that has waited arrives here, and the caller will never have the handle.
        attachment.remove()
        raise
    return attachment


def _can_attach() -> bool:
    if works := fallback.works(table.ENGINE) and fallback.works(table.ATTACH):
        with dynamo.untraced():
            dynamo.hide(__name__, calls.__name__, dynamo.__name__, interrupts.__name__)
    return works


def observing(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Module.__call__`, since hooks would be copied and pickled with a model."""

    @functools.wraps(call)
    def __call__(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _may_be_outermost():
            return call(module, *args, **kwargs)
        with _outermost(module, (args, kwargs)):
            return call(module, *args, **kwargs)

    return __call__


@interrupts.uninterrupted
def end_step(error: BaseException | None = None) -> None:
    """Closes this thread's open step, if it has one."""
    step = _thread.step
    if step is not None and modes.active() is step.recorder:
        _thread.step = step.recorder.after_backward = None
        session.close(step.block, error)


def as_outermost_call(function: object) -> contextlib.AbstractContextManager[object]:
    """For a checkpoint or a chunked call: a step cannot open inside one, so it opens around it."""
    module = function if isinstance(function, torch.nn.Module) else None
    return _outermost(module, None) if _may_be_outermost() else contextlib.nullcontext()


def _may_be_outermost() -> bool:
    # Compiled modules, and whoever has wrapped it since, keep the wrapper after it is removed.
    if _thread.is_inside or not _attachments:
        return False
    return _thread.step is not None or _wants_block()


def _wants_block() -> bool:
    """Evaluation gets one too if weights are offloaded, so that its products read copies."""
    return torch.is_grad_enabled() or _native.offload.is_in_use()


def _step_for(module: torch.nn.Module | None, arguments: Any) -> _Step | None:
    if not patches.is_installed(table.ATTACH) or not calls.is_ordinary():
        return None
    if _thread.step is not None and not _thread.step.recorder.expects_backward():
        end_step()
    if _thread.step is None and _wants_block() and modes.active() is None:
        _begin_step(module, arguments)
    return _thread.step


def _is_attached(attachment: "weakref.ref[Attachment]") -> bool:
    return attachment() in _attachments


def _begin_step(module: torch.nn.Module | None, arguments: Any) -> None:
    covering = [it for it in _attachments if module is not None and it._covers(module)]
    # There is no telling what a checkpoint or a chunked function will call.
    attachment = next(iter(covering or (_attachments if arguments is None else ())), None)
    if attachment is None or (recorder := session.recorder()) is None or recorder.in_block:
        return
    is_trained = module is None or arguments is None or calls.may_need_gradients(module, arguments)
    is_wanted = is_trained or _native.offload.is_in_use()
    if is_wanted and (block := attachment._opener(recorder)) is not None:
        if latest := failures.latest():
            latest.is_attached = functools.partial(_is_attached, weakref.ref(attachment))
        _thread.step = _Step(attachment, recorder, block)
        recorder.after_backward = _after_backward


@interrupts.contextmanager
def _outermost(module: torch.nn.Module | None, arguments: Any) -> Iterator[None]:
    with dynamo.untraced():
        step = _step_for(module, arguments)
    if step is None:
        yield
        return
    _thread.is_inside = step.recorder.is_in_call = True
    try:
        yield
    except BaseException as error:
        end_step(error)
        raise
    finally:
        _thread.is_inside = step.recorder.is_in_call = False
    if step.recorder.call_returned():
        end_step()


def _after_backward(error: BaseException | None) -> None:
    if _thread.step is None or _thread.is_inside or not calls.is_ordinary():
        return
    if error is not None or _thread.step.recorder.is_step_over():
        end_step(error)
