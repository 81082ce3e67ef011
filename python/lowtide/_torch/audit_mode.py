"""Switches an audit on and off: its dispatch mode, and the hooks that all audits share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _python_dispatch

from lowtide import _native
from lowtide._torch import (
    audit_functions,
    audit_probe,
    audit_regions,
    audit_tools,
    compiled,
    modes,
    pool,
    session,
    sharing,
)


class Auditor(_native.audit.Auditor, _python_dispatch.TorchDispatchMode):
    """An audit as a dispatch mode. `__torch_dispatch__` is the Rust method."""

    supports_higher_order_operators = True

    def __init__(self, *options: Any) -> None:
        _python_dispatch.TorchDispatchMode.__init__(self)
        _bind()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise `torch.compile` silently runs eagerly under the mode.
        return True

    @contextlib.contextmanager
    def auditing(self, announce: Callable[[str], None]) -> Iterator[None]:
        is_needed = self.open(torch.get_num_threads())
        try:
            with contextlib.ExitStack() as stack:
                if is_needed:
                    stack.enter_context(_hooks())
                    stack.enter_context(self._beneath_recorder())
                yield
        finally:
            if news := self.close():
                announce(news)

    @contextlib.contextmanager
    def _beneath_recorder(self) -> Iterator[None]:
        """A budget has to record repaired results, and must not see the audit's own runs."""
        with self:
            try:
                if (recorder := modes.active()) is not None:
                    _move(self, lambda stack: stack.index(recorder))
                yield
            finally:
                _move(self, len)


def _move(mode: Any, place: Callable[[list[Any]], int]) -> None:
    """Puts `mode` at the index that `place` picks from the other modes, counted from the bottom."""
    stack: list[Any] = []
    while modes.depth():
        top = _python_dispatch._pop_mode()
        if top is not mode:
            stack.insert(0, top)
    stack.insert(place(stack), mode)
    for each in stack:
        _python_dispatch._push_mode(each)


@functools.cache
def _bind() -> None:
    if not session._is_supported():
        raise RuntimeError(
            f"lowtide cannot audit PyTorch {torch.__version__}\n"
            "help: install PyTorch 2.11 to 2.16, or a newer lowtide"
        )
    _native.audit.bind(audit_tools.Tools())
    pool.can_poison()
    hooks = (audit_functions, audit_probe, audit_regions, audit_tools)
    compiled.hide_from_dynamo(__name__, *(module.__name__ for module in hooks))


def _after_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (auditor := audit_tools.active()) is not None:
        auditor.updated(id(optimizer))


@sharing.SharedChanges
def _hooks(stack: contextlib.ExitStack) -> None:
    """They last while any thread audits, and act only on a thread that does."""
    audit_functions.install(stack)
    audit_regions.install(stack)
    stack.callback(register_optimizer_step_post_hook(_after_update).remove)
