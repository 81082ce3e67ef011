"""Runs a custom call a second time, so that any bytes that it leaves unwritten show."""

import itertools
from typing import Any

import torch

from lowtide._compat import C
from lowtide._torch import describe, modes, storages

# Fresh memory is often all zeros or all ones, and the last pattern may still lie about.
_patterns = itertools.cycle(range(0x41, 0xC0))


def scramble(storage: torch.UntypedStorage) -> None:
    storages.as_bytes(storage).fill_(next(_patterns))


class Rehearsal(modes.Mode):
    """Scrambles what is allocated inside one call, and lists the ops that it runs."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[Any] = set()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Is called below every mode, as a replay is."""
        ours = C.DispatchKeySet(C.DispatchKey.Python).add(C.DispatchKey.PythonTLSSnapshot)
        included = C._dispatch_tls_local_include_set() | ours
        with C._ForceDispatchKeyGuard(included, C._dispatch_tls_local_exclude_set() - ours), self:
            if isinstance(op, torch._ops.OpOverload):
                return describe.run_kernel(op, args, kwargs)
            return op.description.run(*args, **kwargs)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.ops.add(func)
        if func.namespace not in ("aten", "prim", "profiler"):
            return self.run(func, args, kwargs or {})
        with C._DisableTorchDispatch():
            result = func(*args, **(kwargs or {}))
            if func.__name__.removeprefix("new_").startswith("empty"):
                scramble(result.untyped_storage())
        return result
