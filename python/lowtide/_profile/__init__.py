"""`profile`: where the memory of a step goes."""

import os
from types import TracebackType
from typing import Literal, Self

from lowtide import _native
from lowtide._compat import interrupts
from lowtide._profile.tap import Tap


class UsageTable(list[_native.profile.Usage]):
    """Rows, largest first. It prints as a table."""

    def __init__(self, rows: list[_native.profile.Usage], table: str) -> None:
        super().__init__(rows)
        self._table = table

    def __repr__(self) -> str:
        return self._table


class Measurement:
    """What a profile and an estimate share. Sizes are bytes, on `device`."""

    def _recording(self) -> _native.profile.Recording:
        raise NotImplementedError

    @property
    def device(self) -> str:
        """The accelerator that held the most, or else the CPU. A saved file has every device."""
        return self._recording().device

    @property
    def peak_active(self) -> int:
        """The most that tensors and kernels used at once, as `max_memory_allocated` counts it."""
        return self._recording().peak_active

    @property
    def peak_reserved(self) -> int:
        """The most that the allocator held, its cache included."""
        return self._recording().peak_reserved

    @property
    def notes(self) -> list[str]:
        """What was assumed, or could not be seen."""
        return self._recording().notes

    def by(
        self, what: Literal["kind", "phase", "module", "line", "library line", "tensor"]
    ) -> UsageTable:
        """Splits memory up. Each row has a ``name``, the bytes that it held ``at_peak`` and
        ``allocated`` in all, its ``count`` of blocks, and the device's ``peak_active`` and
        ``peak_reserved`` while it allocated.
        """
        return UsageTable(*self._recording().usage(what))

    def over_time(self) -> dict[str, list[float]]:
        """Columns for a chart or a data frame: ``seconds``, ``active``, ``reserved``, each kind
        and ``cached``.
        """
        return self._recording().over_time()

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Writes a file for ``lowtide report`` and ``lowtide fits``, atomically.

        A name that ends in ``.html``, ``.svg`` or ``.png`` gets the page or a picture instead.
        A file that exists is overwritten only with ``force``.
        """
        self._recording().save(path, force)

    def __repr__(self) -> str:
        return self._recording().summary()

    def _repr_html_(self) -> str | None:
        return self._recording().notebook()


class profile(Measurement):
    """Records where memory goes, on CPU, CUDA and MPS, and changes no result::

    with lowtide.profile() as p:
        model(batch).loss.backward()
    print(p)
    p.save("step.lowtide")
    """

    __module__ = "lowtide"

    def __init__(self) -> None:
        self._tap: Tap | None = None
        self._finished: _native.profile.Recording | None = None

    @interrupts.uninterrupted
    def __enter__(self) -> Self:
        if self._tap is not None:
            raise RuntimeError(
                "this profile is already open\nhelp: make another with lowtide.profile()"
            )
        self._tap, self._finished = Tap(), None
        return self

    @interrupts.uninterrupted
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        tap, self._tap = self._tap, None
        if tap is not None:
            try:
                self._finished = tap.recording(error)
            finally:
                tap.close()

    def _recording(self) -> _native.profile.Recording:
        if self._tap is not None:
            return self._tap.recording()
        if self._finished is None:
            raise RuntimeError(
                "this profile has recorded nothing yet\n"
                "help: run the step inside `with lowtide.profile() as p:`"
            )
        return self._finished

    def __repr__(self) -> str:
        return super().__repr__() if self._tap or self._finished else "lowtide.profile()"

    def _repr_html_(self) -> str | None:
        return super()._repr_html_() if self._tap or self._finished else None
