"""What FSDP2 and DDP need."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lowtide._compat import interrupts
from lowtide._structures import Leaf, take_apart
from lowtide._torch import modes

Method = Callable[..., Any]


def gathering(method: Method) -> Method:
    """Gathering refills each weight's storage with the bytes that it had, so it is not a write."""

    @functools.wraps(method)
    def unseen(group: Any, *args: Any, **kwargs: Any) -> Any:
        with modes.unseen():
            return method(group, *args, **kwargs)

    return unseen


def entering(method: Method) -> Method:
    @functools.wraps(method)
    def pre_forward(group: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = modes.active()
        with modes.unseen():
            if recorder is not None:
                recorder.enter_unit(id(group), _gathering_bytes(group))
            return method(group, *args, **kwargs)

    return pre_forward


def leaving(method: Method) -> Method:
    @functools.wraps(method)
    def post_forward(group: Any, module: Any, inputs: Any, output: Any) -> Any:
        recorder = modes.active()
        with modes.unseen():
            if recorder is not None:
                recorder.leave_unit(id(group), _newest_node(output))
            return method(group, module, inputs, output)

    return post_forward


def _newest_node(output: Any) -> int:
    leaves: list[Leaf] = []
    take_apart(output, [], None, leaves)
    nodes = [leaf.value.grad_fn for leaf in leaves if leaf.shape is not None]
    return max((int(node._sequence_nr()) for node in nodes if node is not None), default=0)


def _gathering_bytes(group: Any) -> int:
    """The weights are gathered into one buffer, and then copied out of it."""
    with contextlib.suppress(AttributeError):
        weights = [it.sharded_param for it in group.fsdp_params]
        return 2 * sum(int(weight.numel() * weight.element_size()) for weight in weights)
    return 0


def ddp_of(function: object) -> Any:
    """The DDP module that `function` is, or is a compiled form of; otherwise `None`."""
    if isinstance(function, torch.nn.Module):
        function = function._modules.get("_orig_mod", function)
    return function if isinstance(function, DistributedDataParallel) else None


@interrupts.contextmanager
def inner_call_wrapped(ddp: Any, wrapper: Method) -> Iterator[None]:
    """Passes what a DDP module runs between its collectives, and its arguments, to `wrapper`."""
    vars(ddp)["_run_ddp_forward"] = functools.partial(wrapper, ddp._run_ddp_forward)
    try:
        yield
    finally:
        del vars(ddp)["_run_ddp_forward"]
