"""`Budget`: a limit on the memory of a training step."""

import contextlib
import functools
import numbers
import os
import threading
import warnings
from types import TracebackType
from typing import Literal, Self

import torch

from lowtide import _native
from lowtide._compat import interrupts
from lowtide._engine import failures, session, steps
from lowtide._torch import deferred, devices, modes, pool

Size = int | float | str
_opening = threading.RLock()


class Tradeoff(list[_native.Choice]):
    """The choices for a step, from the plain peak down. It prints as a table."""

    def __init__(self, choices: list[_native.Choice], table: str) -> None:
        super().__init__(choices)
        self._table = table

    def __repr__(self) -> str:
        return self._table


class Budget:
    """Holds each training step to a memory limit, with bit-identical results.

    Make one, and enter it for every step, with forward, loss and backward inside::

        budget = lowtide.Budget("4GiB")
        for batch in loader:
            with budget:
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        print(budget.last)

    Args:
        total: The most tensor bytes on the device, weights and optimizer state included. A number
            of bytes, text such as ``"4GiB"`` or ``"500mb"``, ``"auto"`` for what the device has
            free, or ``"min"`` for the lowest peak at about three extra forwards. With neither
            limit given, it is ``"auto"``.
        extra: Instead of ``total``, the most growth above what was live on entry.
        host: The most host memory that a CUDA device's tensors are offloaded to. By default it is
            what the machine can spare, and is used only when a step does not fit without it. With
            a size, it is also used wherever that is faster, and by ``"min"``. 0 forbids it.
        disk: A folder to offload to. On the CPU and on MPS, it is the only place.
        device: The device to count. By default, the one on which the step runs.
        simulate_oom: On CPU, run out of memory at the limit, as a card of that size would.
        exact: If false, matrix products may be made a tile of rows at a time, so that logits never
            exist. Results then agree to rounding, and the report says what was tiled.
        lossy: With ``"fp8"``, a saved activation may be stored as FP8 when that is cheaper than
            recomputing it. Gradients are then approximate, and the report says what was quantized.
    """

    __module__ = "lowtide"

    def __init__(
        self,
        total: Size | None = None,
        *,
        extra: Size | None = None,
        host: Size | None = None,
        disk: str | os.PathLike[str] | None = None,
        device: torch.device | str | int | None = None,
        simulate_oom: bool = False,
        exact: bool = True,
        lossy: Literal["fp8"] | None = None,
    ) -> None:
        if total is not None and extra is not None:
            raise ValueError(
                "a Budget takes total or extra, not both\n"
                "help: total counts weights and optimizer state too; extra counts only growth"
            )
        if lossy not in (None, "fp8"):
            raise ValueError(
                f'lossy must be "fp8" or None, not {lossy!r}\n'
                "help: leave it out for bit-identical gradients"
            )
        if not isinstance(exact, bool):
            raise TypeError(
                f"exact must be True or False, not {exact!r}\n"
                "help: leave it out for bit-identical gradients"
            )
        if not isinstance(disk, str | os.PathLike | None):
            raise TypeError(
                f"disk must be the path of a folder, not {type(disk).__name__}\n"
                'help: write it like disk="/scratch"'
            )
        self._exact, self._lossy, self._tiers = exact, lossy, {"host": host, "disk": disk}
        self._name, self._limit = ("extra", extra) if extra is not None else ("total", total)
        limit = _as_text(self._name, self._limit)
        self._state = _native.BudgetState(
            limit,
            extra is not None,
            lossy is not None,
            not exact,
            None if host is None else _as_text("host", host),
            None if disk is None else os.path.expanduser(disk),
        )
        if simulate_oom and self._state.is_min:
            raise ValueError(
                'simulate_oom needs a limit to run out of memory at, and "min" has none\n'
                'help: give the size of the card, as in Budget("4GiB", simulate_oom=True)'
            )
        self._pool = pool.PoolHandle(bool(simulate_oom))
        self._named_device = None if device is None else devices.require(device)
        self._device = self._named_device or (devices.find(None) if simulate_oom else None)
        self._counted: set[devices.Device] = set()
        self._open: list[contextlib.ExitStack] = []
        self._make_way()

    @interrupts.uninterrupted
    def _make_way(self) -> None:
        """Offloads what is above the limit already, so that there is room to build the rest."""
        device = self._device or devices.likely()
        if not isinstance(device, devices.Cuda) or modes.active() is not None:
            return
        if self._state.has_to_make_way(device.totals()[0]) and (recorder := session.recorder()):
            self._begin(recorder, modes.depth()).close()

    @property
    def last(self) -> _native.StepReport | None:
        """The report of the last block; `None` before the first, or with `LOWTIDE_DISABLE=1`."""
        return self._state.last

    def tradeoff(self) -> Tradeoff:
        """Predicts, for the last step, what each peak would cost in time. It runs no step.

        Each choice has ``peak_bytes``, ``slowdown`` and the ``limit_bytes`` to ask for.
        """
        choices, table = self.last._tradeoff() if self.last else ([], "")
        if not choices and self.last and self.last.host_bytes + self.last.disk_bytes:
            raise RuntimeError(
                "tensors left the device in the middle of the last step, so it predicts no other\n"
                "help: run a few more steps first"
            )
        if not choices:
            raise RuntimeError(
                "there is no whole step to predict from\n"
                "help: run a forward and its backward inside one `with budget:` first"
            )
        return Tradeoff(choices, table)

    def __repr__(self) -> str:
        device = f", device='{self._named_device.torch_device}'" if self._named_device else ""
        simulated = ", simulate_oom=True" if self._pool.simulate_oom else ""
        lossy = f", lossy={self._lossy!r}" if self._lossy else ""
        exact = "" if self._exact else ", exact=False"
        tiers = "".join(f", {name}={it!r}" for name, it in self._tiers.items() if it is not None)
        options = f"{tiers}{device}{simulated}{exact}{lossy}"
        return f"Budget({self._name}={self._limit or 'auto'!r}{options})"

    def attach(self, model: torch.nn.Module) -> steps.Attachment:
        """Budgets every step of ``model``, under any trainer, until the result's ``remove()``.

        A step opens when the model, or a part of it, is called with gradients on, and ends with
        its backward. The model is not changed.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"Budget.attach needs a torch.nn.Module, not {type(model).__name__}\n"
                "help: pass the model that the trainer calls, or use `with budget:` around the step"
            )
        return steps.attach(functools.partial(self._begin, floor=0), model)

    @interrupts.uninterrupted
    def __enter__(self) -> Self:
        steps.end_step()
        recorder = session.recorder()
        self._open.append(self._begin(recorder, None) if recorder else contextlib.ExitStack())
        return self

    @interrupts.uninterrupted
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        session.close(self._open.pop(), error)

    def _begin(self, recorder: session.Recorder, floor: int | None) -> contextlib.ExitStack:
        """Opens the user's own `with` block or, above `floor` lasting modes, an unmarked step."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(recorder.only_block())
            with _opening:
                if floor is not None:
                    # Another thread's step may be open, and may never end. This one starts afresh.
                    self._state.recover()
                device = self._device or devices.likely()
                self._open_on(recorder, device, is_guess=True)
            stack.push(functools.partial(self._close, recorder, floor is None))
            stack.push(functools.partial(_end_tiles, recorder))
            device.prepare()
            if floor is None:
                stack.enter_context(recorder.recording(shadow_hooks=False))
            else:
                stack.enter_context(recorder.recording_beneath(floor))
            return stack.pop_all()

    def _open_on(
        self, recorder: session.Recorder, device: devices.Device, is_guess: bool = False
    ) -> None:
        meter = device.meter()
        self._pool.prepare(device)
        if self._state.is_total and device not in self._counted:
            device.scan_heap()
            self._counted.add(device)
        may_move = is_guess and self._named_device is None
        relocate = functools.partial(self._move_to, recorder) if may_move else None
        free = device.free_bytes() if self._state.is_auto else device.size
        self._pool.open(device, recorder.enter(self._state, device, meter, free, relocate))
        self._device = recorder.device = device
        failures.follow(recorder, self._state, device)

    def _move_to(self, recorder: session.Recorder, device: devices.Device) -> None:
        self._open_on(recorder, device)
        device.prepare()

    def _close(
        self,
        recorder: session.Recorder,
        is_marked: bool,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._pool.close()
        if recorder.is_broken:
            self._state.recover()
        elif warning := failures.close(recorder, self._state, error, is_marked):
            warnings.warn(warning, RuntimeWarning, stacklevel=6)


def _end_tiles(recorder: session.Recorder, kind: type[BaseException] | None, *_: object) -> None:
    deferred.unguard()
    if not recorder.is_broken:
        recorder.end_tiles(kind is not None)


def _as_text(name: str, size: Size | None) -> str:
    if size is None or isinstance(size, str):
        return "auto" if size is None else size
    if isinstance(size, bool) or not isinstance(size, numbers.Real):
        raise TypeError(
            f"{name} must be a number of bytes or text, not {type(size).__name__}\n"
            'help: write it like 4_000_000_000, "4GiB", "auto" or "min"'
        )
    # `0.6 * peak` is a fair limit, but a bare 0.6 is somebody hoping for a share.
    return f"{int(size)} B" if 1 <= size < float("inf") else str(size)
