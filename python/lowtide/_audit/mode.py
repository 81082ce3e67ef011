"""Switches an audit on and off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

from lowtide import _native
from lowtide._audit import compiled, functions, graphs, probe, regions, tools
from lowtide._compat import fallback, interrupts, patches, table
from lowtide._torch import bindings, dispatcher, dynamo, forwards, modes, pool


class Auditor(_native.audit.Auditor, modes.Mode):
    """An audit as a dispatch mode. `__torch_dispatch__` is the Rust method."""

    def __init__(self, *options: Any) -> None:
        modes.Mode.__init__(self)
        _bind()

    @interrupts.contextmanager
    def auditing(self, announce: Callable[[str], None]) -> Iterator[None]:
        is_needed = self.open(torch.get_num_threads())
        try:
            with contextlib.ExitStack() as stack:
                if is_needed:
                    stack.enter_context(patches.installed(table.AUDIT))
                    stack.callback(forwards.restore_all)
                    stack.enter_context(self._beneath_recorder())
                yield
        finally:
            if news := self.close():
                announce(news)

    @interrupts.contextmanager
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
    fallback.require(table.AUDIT, bindings.bind())
    _native.audit.bind(tools.Tools())
    dispatcher.hide(Auditor)
    pool.can_poison()
    hooks = (compiled, forwards, functions, graphs, patches, probe, regions, tools)
    dynamo.hide(__name__, *(module.__name__ for module in hooks))


def counting_updates(hooks: Any) -> patches.WithHook:
    return patches.WithHook(hooks, _after_update)


def _after_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (auditor := tools.active()) is not None:
        auditor.updated(id(optimizer))
