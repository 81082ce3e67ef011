"""Checks, once, the undocumented PyTorch behaviour on which correctness rests."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from lowtide._compat import header


class Surprise(Exception):
    """This PyTorch does not behave as lowtide assumes."""


def run(bindings: Any) -> None:
    # A new thread has none of the caller's modes, hooks or profilers.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_check_all, bindings).result()
        bindings.header_offset = pool.submit(header.offset).result()
        if bindings.header_offset is not None:
            bindings.internals = pool.submit(header.internals).result()


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise Surprise(what)


def _check_all(bindings: Any) -> None:
    tensor = torch.zeros(2, device="cpu")
    storage = tensor.untyped_storage()
    _expect(storage is tensor[1:].untyped_storage(), "a storage has several Python objects")
    guard, outside = bindings.below_autograd(), bindings.excluded_keys()
    for _ in range(2):
        _expect(bindings.excluded_keys() == outside, "a guard acts outside its block")
        with guard:
            _expect(bindings.excluded_keys() != outside, "a guard cannot be entered twice")
    with guard:
        probe = tensor.detach()
        probe.data = torch.empty(0, device="cpu")
    tensor.add_(1)
    _expect(probe._version == tensor._version == 1, "detach does not share the version counter")
    alone, view = sys.getrefcount(tensor), tensor[1:]
    _expect(sys.getrefcount(tensor) == alone + 1, "views do not refer to their bases' objects")
    del view
    while_used = sys.getrefcount(storage)
    del tensor
    _expect(sys.getrefcount(storage) == while_used - 1, "tensors do not refer to storage objects")

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            _expect(not bindings.is_outside_function(), "custom Functions cannot be told apart")
            return x.clone()

    # In PyTorch 2.11 a node's Python object does not keep it alive, so the result has to.
    result = Probe.apply(torch.zeros(2, device="cpu", requires_grad=True))
    node = result.grad_fn
    _expect(node._sequence_nr() == bindings.next_sequence() - 1, "nodes are numbered differently")
    _expect(list(node._input_metadata[0].shape) == [2], "nodes do not tell their gradients' shapes")
