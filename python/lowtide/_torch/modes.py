"""The two per-thread stacks that the recorder sits on: dispatch modes and saved-tensor hooks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.utils import _python_dispatch

from lowtide import _native
from lowtide._compat import C, interrupts


class Mode(_python_dispatch.TorchDispatchMode):
    """A mode that concerns only its own thread.

    PyTorch's `__enter__` also sets flags for the process, which two threads can leave set.
    """

    supports_higher_order_operators = True
    # It only watches, so a step is the same if some of its ops go unseen.
    is_passive = False

    def __init__(self) -> None:
        _python_dispatch.TorchDispatchMode.__init__(self)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise `torch.compile` silently runs eagerly under the mode.
        return True

    @interrupts.uninterrupted
    def __enter__(self) -> Self:
        _python_dispatch._push_mode(self)
        return self

    @interrupts.uninterrupted
    def __exit__(self, *exception: Any) -> None:
        _python_dispatch._pop_mode()


def stack() -> list[Any]:
    """This thread's modes, from the bottom."""
    return [C._get_dispatch_stack_at(index) for index in range(depth())]


def active() -> Any:
    """The recorder on this thread's mode stack, if there is one."""
    for index in range(C._len_torch_dispatch_stack()):
        if isinstance(mode := C._get_dispatch_stack_at(index), _native.Recorder):
            return mode
    return None


@interrupts.contextmanager
def suspended(recorder: Any) -> Iterator[None]:
    """Takes `recorder`, and no other mode, off the stack."""
    _native.forget_last_op()
    above = []
    while (mode := _python_dispatch._pop_mode()) is not recorder:
        above.append(mode)
    for mode in reversed(above):
        _python_dispatch._push_mode(mode)
    try:
        yield
    finally:
        for _ in above:
            _python_dispatch._pop_mode()
        for mode in (recorder, *reversed(above)):
            _python_dispatch._push_mode(mode)


@interrupts.contextmanager
def unseen(by_any: bool = False) -> Iterator[None]:
    """Suspends this thread's recorder and the modes of profiles, or every mode of ours."""
    with contextlib.ExitStack() as restore:
        for mode in stack():
            if isinstance(mode, Mode) and (by_any or mode.is_passive):
                restore.enter_context(suspended(mode))
        yield


def constructing_unseen(new: Callable[..., Any]) -> Any:
    """Wraps `Tensor.__new__`. A mode's result is a plain tensor for life, and no subclass."""

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is torch.Tensor or torch.compiler.is_dynamo_compiling():
            return new(cls, *args, **kwargs)
        with unseen(by_any=True):
            return new(cls, *args, **kwargs)

    return staticmethod(__new__)


@interrupts.contextmanager
def beneath(recorder: Any, floor: int) -> Iterator[None]:
    """Puts `recorder` under all but the lowest `floor` modes, and its hooks under all others.

    Whoever entered those can then leave them, or enter more, while the recorder stays.
    """

    def stays(mode: Any) -> bool:
        # An audit's own runs are not part of the step, and its repairs are.
        return depth() <= floor or isinstance(mode, _native.audit.Auditor)

    with _lifted(stays, lambda: False):
        _python_dispatch._push_mode(recorder)
        pack = _push_hooks_of(recorder)
    try:
        yield
    finally:
        # What a dead thread left open is collected on some other thread.
        if active() is recorder:
            with _lifted(lambda mode: mode is recorder, hooks_are_ours):
                _python_dispatch._pop_mode()
                _pop_our_hooks(pack)


@interrupts.contextmanager
def _lifted(
    stops_at_mode: Callable[[Any], bool], stops_at_hooks: Callable[[], bool]
) -> Iterator[None]:
    """Takes modes and hooks off their stacks, down to the first that is to stay."""
    with contextlib.ExitStack() as restore:
        while (count := C._len_torch_dispatch_stack()) and not stops_at_mode(
            C._get_dispatch_stack_at(count - 1)
        ):
            restore.callback(_python_dispatch._push_mode, _python_dispatch._pop_mode())
        while (
            hooks := C._autograd._top_saved_tensors_default_hooks(True)
        ) and not stops_at_hooks():
            C._autograd._pop_saved_tensors_default_hooks()
            restore.callback(C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def is_tracing() -> bool:
    """Whether one of PyTorch's own modes is on, as for fake tensors. Those run after all others."""
    keys = C._TorchDispatchModeKey.__members__.values()
    return any(C._get_dispatch_mode(key) is not None for key in keys)


def depth() -> int:
    """How many modes are on."""
    return int(C._len_torch_dispatch_stack())


class _Thread(threading.local):
    def __init__(self) -> None:
        # Our hooks that are off the stack for as long as hooks are disabled, from the top.
        self.lifted: list[Any] = []
        # Those that are off it for as long as a step goes unrecorded.
        self.standing_by: list[Any] = []


_thread = _Thread()


@interrupts.contextmanager
def hooks_of(recorder: _native.Recorder) -> Iterator[None]:
    pack = _push_hooks_of(recorder)
    try:
        yield
    finally:
        _pop_our_hooks(pack)


def _push_hooks_of(recorder: _native.Recorder) -> object:
    """Returns the pack hook, by which the pair is known."""
    pack: Any = functools.partial(recorder.pack)
    # Selective checkpointing raises under saved-tensor hooks, unless they are marked like its own.
    pack._checkpoint_internal, pack._user_hooks = True, None
    C._autograd._push_saved_tensors_default_hooks(pack, recorder.unpack)
    return pack


def _pop_our_hooks(pack: object) -> None:
    if _thread.standing_by and _thread.standing_by[0][0] is pack:
        del _thread.standing_by[0]
    elif _thread.lifted:
        del _thread.lifted[0]
    else:
        C._autograd._pop_saved_tensors_default_hooks()


def hooked_recorder() -> _native.Recorder | None:
    """The one whose saved-tensor hooks are on top, if any."""
    hooks = C._autograd._top_saved_tensors_default_hooks(True)
    owner = hooks and getattr(hooks[1], "__self__", None)
    return owner if isinstance(owner, _native.Recorder) else None


def hooks_are_ours() -> bool:
    return hooked_recorder() is not None


def _take_hooks() -> list[Any]:
    """Takes our hooks off the top of the stack."""
    taken = []
    while hooks_are_ours():
        taken.append(C._autograd._top_saved_tensors_default_hooks(True))
        C._autograd._pop_saved_tensors_default_hooks()
    return taken


def _put_back(taken: list[Any]) -> None:
    while taken:
        C._autograd._push_saved_tensors_default_hooks(*taken.pop())


@interrupts.contextmanager
def hooks_suspended() -> Iterator[None]:
    taken = _take_hooks()
    try:
        yield
    finally:
        _put_back(taken)


@interrupts.uninterrupted
def lift_hooks() -> None:
    """Suspends our hooks until `lower_hooks`, or until their block ends."""
    _thread.lifted += _take_hooks()


@interrupts.uninterrupted
def lower_hooks() -> None:
    _put_back(_thread.lifted)


def stand_by() -> None:
    """Takes our hooks off for a step that goes unrecorded, unless others are on top of them."""
    _thread.standing_by += _take_hooks()


def is_standing_by() -> bool:
    return bool(_thread.standing_by)


def resume() -> None:
    """Undoes `stand_by`. The user may have put hooks on since, or disabled them."""
    if not C._autograd._saved_tensors_hooks_is_enabled():
        _thread.lifted += _thread.standing_by
        _thread.standing_by.clear()
    elif _thread.standing_by:
        with _lifted(lambda _: True, lambda: False):
            _put_back(_thread.standing_by)
