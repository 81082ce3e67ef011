"""What a test may ask of the mock GPU. It can be imported only under `run`, and needs no torch."""

import contextlib
import functools

from mockcuda import runtime
from mockcuda.runtime import driver_calls, launches, lost_launches, set_capacity, waits

__all__ = [
    "capturing",
    "driver_calls",
    "launches",
    "lost_launches",
    "planted",
    "set_capacity",
    "take_races",
    "waits",
]


def take_races():
    """One sentence for each distinct race between streams since the last call."""
    return runtime.take_races().decode().splitlines()


@contextlib.contextmanager
def planted(op, fault):
    """Computes `op`, such as `aten.sin.default`, as `fault(compute, *args, **kwargs)`.

    The arguments are CPU tensors over the device's bytes, and `compute` gives the right result.
    """
    import torch

    from mockcuda import values

    if op not in values.COMPUTE:
        raise ValueError(f"{op} is not an overload with a CUDA kernel of its own")
    with torch.library._scoped_library("aten", "IMPL") as library:
        values.register(library, op, functools.partial(fault, values.COMPUTE[op]))
        yield


def capturing():
    """A block in which PyTorch captures a graph. The work runs at once, and a wait is an error."""
    import torch

    return torch.cuda.graph(torch.cuda.CUDAGraph())
