"""Tells the tape of each optimizer step, and of the state that it is about to allocate."""

from typing import Any

import torch
from torch import optim

from lowtide._compat import patches
from lowtide._engine import backward
from lowtide._torch import census, modes


def announcing(hooks: Any) -> patches.WithHook:
    return patches.WithHook(hooks, _before_update)


def _before_update(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> None:
    # An optimizer in a gradient hook must not apply what a wrong replay has made.
    backward.settle_checksums()
    recorder = modes.active()
    # An unmarked step is only open now if it has a graph left, and the update is no part of it.
    if recorder is not None and recorder.device is not None and not recorder.after_backward:
        recorder.before_update(_new_state_bytes(optimizer, recorder.device.torch_device))


def _new_state_bytes(optimizer: optim.Optimizer, device: torch.device) -> int:
    """A lower bound, which is 0 for an optimizer that is not PyTorch's own."""
    return sum(
        copies * weight.nbytes
        for group in optimizer.param_groups
        if (copies := census.copies_per_weight(optimizer, group))
        for weight in group["params"]
        if not optimizer.state.get(weight)
        and type(weight) in (torch.nn.Parameter, torch.Tensor)
        and weight.grad is not None
        and not weight.grad.is_sparse
        and weight.device == device
    )
