"""Tells, before an optimizer's first step, how much state it is about to allocate."""

from typing import Any

import torch
from torch import optim


def _copies_per_weight(optimizer: optim.Optimizer, group: dict[str, Any]) -> int:
    # Exact types only: a subclass may keep its state elsewhere, or in fewer bits.
    kind = type(optimizer)
    if kind in (optim.Adam, optim.AdamW):
        return 2 + bool(group["amsgrad"])
    if kind in (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.Rprop):
        return 2
    if kind is optim.RMSprop:
        return 1 + bool(group["momentum"]) + bool(group["centered"])
    return int(kind is optim.SGD and bool(group["momentum"]))


def new_state_bytes(optimizer: optim.Optimizer, device: torch.device) -> int:
    """A lower bound, which is 0 for an optimizer that is not PyTorch's own."""
    return sum(
        copies * weight.nbytes
        for group in optimizer.param_groups
        if (copies := _copies_per_weight(optimizer, group))
        for weight in group["params"]
        if not optimizer.state.get(weight)
        and type(weight) in (torch.nn.Parameter, torch.Tensor)
        and weight.grad is not None
        and not weight.grad.is_sparse
        and weight.device == device
    )
