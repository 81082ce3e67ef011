"""Under FSDP2 each chunk gathers the weights, so a rank with fewer chunks would hang the others."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from lowtide import _native
from lowtide._chunked import trial
from lowtide._compat import fallback, interrupts, patches, table
from lowtide._torch import modes

_thread = threading.local()


@interrupts.contextmanager
def compared(call: _native.ChunkedCall) -> Iterator[None]:
    """Tells `call` how the other ranks cut their batches, should its function use FSDP2."""
    is_possible = "torch.distributed.fsdp" in sys.modules and dist.is_initialized()
    with contextlib.ExitStack() as stack:
        if is_possible and fallback.works(table.CHUNKED_FSDP):
            stack.enter_context(patches.installed(table.CHUNKED_FSDP))
            stack.callback(setattr, _thread, "call", getattr(_thread, "call", None))
            _thread.call = call
        yield


def comparing(method: Callable[..., Any]) -> Callable[..., Any]:
    """Every rank has a first chunk, so all reach its first gather."""

    @functools.wraps(method)
    def pre_forward(group: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := getattr(_thread, "call", None)) is None:
            return method(group, *args, **kwargs)
        with modes.unseen():
            if own := call.ask_ranks():
                mesh, most = group.mesh_info.mesh, torch.tensor(own, device=group.device)
                for dimension in range(mesh.ndim):
                    dist.all_reduce(most, dist.ReduceOp.MAX, mesh.get_group(dimension))
                call.hear_ranks(most.tolist())
        with modes.unseen() if trial.current() else contextlib.nullcontext():
            return method(group, *args, **kwargs)

    return pre_forward
