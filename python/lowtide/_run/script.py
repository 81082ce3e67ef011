"""The part of `lowtide run` inside the script's process. It waits for torch's import."""

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import lowtide
from lowtide import _native

if TYPE_CHECKING:
    from lowtide._engine.session import Recorder

VARIABLE = "LOWTIDE_RUN"
_EXPANDED = (
    "lowtide: turned on CUDA's expandable segments, so that more fits; "
    "set PYTORCH_ALLOC_CONF=expandable_segments:False to keep them off\n"
)


@dataclass
class Options:
    total: str | None
    extra: str | None
    host: str | None
    disk: str | None
    inexact: bool
    audit: bool
    report: str | None
    force: bool
    # The script started this process. Most such are data loaders or compilers, and stay silent.
    is_child: bool = False


def start() -> None:
    if VARIABLE in os.environ:
        options = Options(**json.loads(os.environ[VARIABLE]))
        os.environ[VARIABLE] = json.dumps(asdict(replace(options, is_child=True)))
        run = Run(options)
        atexit.register(run.finish)
        if "torch" in sys.modules:
            run.attach()
        else:
            sys.meta_path.insert(0, AfterImport("torch", run.attach))


def rank_from_environment() -> int | None:
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", ""))
    return int(rank) if rank.isdecimal() and os.environ.get("WORLD_SIZE") != "1" else None


class Run:
    """One process's budget, audit and profile."""

    def __init__(self, options: Options) -> None:
        self._options, self._rank = options, rank_from_environment()
        self._budget: lowtide.Budget | None = None
        self._profile: Any = None
        self._tools = contextlib.ExitStack()
        self._floor: int | None = None
        self._has_chosen_segments = False
        # The process in which a step has run, or which has to speak even if none does.
        self._speaker = None if options.is_child else os.getpid()

    def attach(self) -> None:
        import torch

        from lowtide._engine import steps

        if self._options.total != "off":
            it = self._options
            self._budget = lowtide.Budget(
                it.total, extra=it.extra, host=it.host, disk=it.disk, exact=not it.inexact
            )
            torch.cuda._lazy_call(self._stand_by)
        self._attachment = steps.attach(self._begin_step, None)
        if not self._options.is_child:
            self._start_tools()

    def _stand_by(self) -> None:
        """CUDA has started. A model that is too large for it is loaded partly into host memory."""
        import torch

        from lowtide._compat import fallback, may_hook, table
        from lowtide._engine import session

        is_native = torch.version.hip is None and torch.cuda.get_allocator_backend() == "native"
        is_supported = is_native and may_hook() and fallback.works(table.OFFLOAD)
        is_ready = is_supported and session.recorder() and _native.offload.hook_spilling(True)
        if self._budget and is_ready:
            self._budget._state.stand_by()

    def _start_tools(self) -> None:
        from lowtide._torch import modes

        if self._options.report:
            self._profile = lowtide.profile().__enter__()
        if self._options.audit:
            self._tools.enter_context(lowtide.audit())
        self._floor = modes.depth() if self._options.audit else 0

    def _begin_step(self, recorder: "Recorder") -> contextlib.ExitStack | None:
        import torch.distributed as dist
        from torch.utils.data import get_worker_info

        if get_worker_info() is not None:
            return None
        if self._speaker != os.getpid():
            from multiprocessing.util import Finalize

            self._speaker = os.getpid()
            # A forked process ends without `atexit`.
            Finalize(None, self.finish, exitpriority=0)
        if self._floor is None:
            self._start_tools()
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._rank = dist.get_rank()
        if self._budget is None:
            self._attachment.remove()
            return None
        self._choose_segments()
        return self._budget._begin(recorder, self._floor)

    def _choose_segments(self) -> None:
        """This waits for the first step on CUDA. Weights and data loaders' tensors are then in
        ordinary segments, which can be shared between processes wherever CUDA allows that."""
        from lowtide._torch import devices, segments

        if self._has_chosen_segments or not isinstance(device := devices.likely(), devices.Cuda):
            return
        self._has_chosen_segments = True
        if segments.expand_by_default(device.torch_device) and not self._rank:
            with contextlib.suppress(OSError, ValueError):
                sys.stderr.write(_EXPANDED)

    def finish(self) -> None:
        if self._speaker != os.getpid():
            return
        self._speaker = None
        title = "lowtide" if self._rank is None else f"lowtide, rank {self._rank}"
        lines = []
        if self._floor is None:
            lines.append(f"{title}: the script did not import torch, so there is nothing to report")
        else:
            self._attachment.remove()
            self._tools.close()
            if self._budget:
                from lowtide._engine import failures

                # It has come outside any step and any optimizer, as in clipping or evaluation.
                failures.tell_of_offloading(self._budget._state)
                failures.summarize(getattr(sys, "last_value", None))
            lines += [self._budget._state.summary(title)] if self._budget else []
            lines += [f"{title}: {self._write_report()}"] if self._profile else []
        with contextlib.suppress(OSError, ValueError):  # The script has closed the stream.
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            # In one write, so that ranks do not interleave.
            sys.stderr.write("".join(f"{line}\n" for line in lines))

    def _write_report(self) -> str:
        error = getattr(sys, "last_value", None)
        self._profile.__exit__(error and type(error), error, None)
        path = _native.report_path(Path(self._options.report or ""), self._rank)
        # The rank was not known at the start, when this could have been refused.
        while path.exists() and not self._options.force:
            path = path.with_stem(f"{path.stem}.new")
        try:
            self._profile.save(path, force=self._options.force)
        except (OSError, ValueError) as failure:
            return f"could not write the report: {failure}"
        return f"wrote {path}"


class AfterImport:
    """A finder that calls `callback` once the module `name` has been imported."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._is_asking = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_asking = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            # Otherwise a thread that the callback waits for would wait for this import.
            spec._initializing = False
            self._callback()

        spec.loader.exec_module = exec_module
        found: ModuleSpec = spec
        return found
