"""`audit`: names the op that makes a step's gradients wrong."""

import contextlib
import sys
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self

from lowtide import _native
from lowtide._audit import mode, tools
from lowtide._compat import interrupts

Finding = _native.audit.Finding


class audit:
    """Checks every op of the real step, and lists the root causes of wrong gradients.

    Put it around forward, backward and the optimizer::

        with lowtide.audit() as audit:
            model(**batch).loss.backward()
            optimizer.step()
        for finding in audit.findings:
            print(finding)

    It compares kernels with a float64 reference and with a run on dirty memory, derivatives with
    finite differences, compiled regions with their eager run, and the two runs of
    ``torch.utils.checkpoint`` with each other. New findings are printed to standard error when the
    block ends. One audit may be entered many times.

    Args:
        repair: Put the reference's result in place of one that is proven wrong.
        every: Audit the first step and then one in this many. Each entry of the block is a step.
            In the others, only kernels that are known to need repair are checked.
        only: Check nothing but these ops: names such as ``"aten.mm"``, or earlier findings.
        ignore: Function classes, ops or their names that are not to be checked.
    """

    __module__ = "lowtide"

    def __init__(
        self, repair: bool = False, *, every: int = 1, only: Any = None, ignore: Any = ()
    ) -> None:
        if not isinstance(repair, bool):
            raise TypeError(
                f"repair must be True or False, not {type(repair).__name__}\n"
                "help: an audit takes no model; write `with lowtide.audit():` around the step"
            )
        if isinstance(every, bool) or not isinstance(every, int) or not 1 <= every < 2**63:
            raise ValueError(
                f"every must be a whole number of steps from 1 up, not {every!r}\n"
                "help: every=100 audits the first step and then each hundredth"
            )
        chosen = None if only is None else _names("only", only)
        for name in chosen or ():
            if not tools.is_op_or_function(name):
                raise ValueError(
                    f"only: there is no op or autograd Function called {name!r}\n"
                    'help: pass a finding, or its op, as in only="aten.embedding_dense_backward"'
                )
        self._auditor = mode.Auditor(repair, every, chosen, _names("ignore", ignore))
        self._block: contextlib.AbstractContextManager[None] | None = None

    @property
    def findings(self) -> list[Finding]:
        """One for each root cause, in the order in which they were first seen."""
        return self._auditor.findings()

    @property
    def checked(self) -> int:
        """How many calls were compared with a reference."""
        return self._auditor.checked()

    @property
    def unchecked(self) -> dict[str, int]:
        """How many calls of each op could not be: they are random, compiled or have none."""
        return self._auditor.unchecked()

    def to_json(self) -> str:
        """The findings and the counts, with a format version."""
        return self._auditor.to_json()

    def __repr__(self) -> str:
        return self._auditor.summary()

    @interrupts.uninterrupted
    def __enter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError(
                "this audit is already open\n"
                "help: enter it once around the step; another thread needs an audit of its own"
            )
        block = self._auditor.auditing(_announce)
        block.__enter__()
        self._block = block
        return self

    @interrupts.uninterrupted
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(kind, error, traceback)


def _announce(news: str) -> None:
    print(news, file=sys.stderr)


def _names(option: str, given: Any) -> list[str]:
    is_one = not isinstance(given, Iterable) or tools.name_of(given) is not None
    names = []
    for item in [given] if is_one else given:
        if (name := tools.name_of(item)) is None:
            raise TypeError(
                f"{option} takes ops, Function classes, findings or names, not "
                f'{type(item).__name__}\nhelp: write {option}=[MyFunction, "aten.mm"]'
            )
        names.append(name)
    return names
