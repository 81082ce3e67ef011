"""The two per-thread stacks that the recorder sits on: dispatch modes and saved-tensor hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

from lowtide import _native
from lowtide._torch import C


def active() -> Any:
    """The recorder on this thread's mode stack, if there is one."""
    for index in range(C._len_torch_dispatch_stack()):
        if isinstance(mode := C._get_dispatch_stack_at(index), _native.Recorder):
            return mode
    return None


@contextlib.contextmanager
def suspended(recorder: Any) -> Iterator[None]:
    """Takes `recorder`, and no other mode, off the stack."""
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


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Suspends this thread's recorder, if it has one, and the modes of profiles."""
    with contextlib.ExitStack() as stack:
        for mode in _python_dispatch._get_current_dispatch_mode_stack():
            if isinstance(mode, _native.Recorder) or getattr(mode, "is_onlooker", False):
                stack.enter_context(suspended(mode))
        yield


@contextlib.contextmanager
def beneath(recorder: Any, floor: int) -> Iterator[None]:
    """Puts `recorder` under all but the lowest `floor` modes, and its hooks under all others.

    Whoever entered those can then leave them, or enter more, while the recorder stays.
    """

    def stays(mode: Any) -> bool:
        # An audit's own runs are not part of the step, and its repairs are.
        return depth() <= floor or isinstance(mode, _native.audit.Auditor)

    with _lifted(stays, lambda: False):
        _python_dispatch._push_mode(recorder)
        hooks_of(recorder).__enter__()
    try:
        yield
    finally:
        # What a dead thread left open is collected on some other thread.
        if active() is recorder:
            with _lifted(lambda mode: mode is recorder, hooks_are_ours):
                _python_dispatch._pop_mode()
                C._autograd._pop_saved_tensors_default_hooks()


@contextlib.contextmanager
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


def hooks_of(recorder: _native.Recorder) -> torch.autograd.graph.saved_tensors_hooks:
    pack: Any = functools.partial(recorder.pack)
    # Selective checkpointing raises under saved-tensor hooks, unless they are marked like its own.
    pack._checkpoint_internal, pack._user_hooks = True, None
    return torch.autograd.graph.saved_tensors_hooks(pack, recorder.unpack)


def hooks_are_ours() -> bool:
    hooks = C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and isinstance(getattr(hooks[1], "__self__", None), _native.Recorder)


@contextlib.contextmanager
def hooks_suspended() -> Iterator[None]:
    """Takes our hooks off the top of the stack."""
    popped = []
    while hooks_are_ours():
        popped.append(C._autograd._top_saved_tensors_default_hooks(True))
        C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(popped):
            C._autograd._push_saved_tensors_default_hooks(*hooks)
