"""Checks, once, the undocumented PyTorch behaviour on which correctness rests."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from lowtide._torch.bindings import Bindings


class Surprise(Exception):
    """This PyTorch does not behave as lowtide assumes."""


def run(bindings: Bindings) -> None:
    # A new thread has none of the caller's modes, hooks or profilers.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_check_all, bindings).result()


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise Surprise(what)


def _check_all(bindings: Bindings) -> None:
    _expect(hasattr(torch.autograd, "_engine_run_backward"), "backward has another entry point")

    tensor = torch.zeros(2, device="cpu")
    storage = tensor.untyped_storage()
    _expect(storage is tensor[1:].untyped_storage(), "a storage has several Python objects")
    with bindings.below_autograd():
        probe = tensor.detach()
        probe.data = torch.empty(0, device="cpu")
    tensor.add_(1)
    _expect(probe._version == tensor._version == 1, "detach does not share the version counter")
    while_used = sys.getrefcount(storage)
    del tensor
    _expect(sys.getrefcount(storage) == while_used - 1, "tensors do not refer to storage objects")

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            _expect(not bindings.is_outside_function(), "custom Functions cannot be told apart")
            return x.clone()

    node = Probe.apply(torch.zeros(2, device="cpu", requires_grad=True)).grad_fn
    _expect(node._sequence_nr() == bindings.next_sequence() - 1, "nodes are numbered differently")
    _expect(list(node._input_metadata[0].shape) == [2], "nodes do not tell their gradients' shapes")
