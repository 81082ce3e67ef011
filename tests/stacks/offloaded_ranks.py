"""DDP and FSDP2 on two gloo ranks, with a folder to offload to."""

import contextlib
import functools
import sys

import lowtide
import torch
import torch.distributed as dist
from common import Block, tower
from lowtide import _native
from torch import nn
from torch.distributed.fsdp import fully_shard


def sharded(model):
    for unit in (*(it for it in model if isinstance(it, Block)), model):
        fully_shard(unit)
    return model


def train(wrap, budget):
    torch.manual_seed(0)
    model = wrap(tower())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    for batch in torch.randn(3, 512, 64):
        with budget or contextlib.nullcontext():
            model(batch).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    weights = [it.detach() for it in model.parameters()]
    weights = [it.to_local() if wrap is sharded else it for it in weights]
    has_moved = any(_native.offload.is_offloaded(it.data_ptr()) for it in weights)
    assert has_moved == (budget is not None and wrap is not sharded)
    assert budget is None or budget.last.disk_bytes > 0
    return torch.cat([it.flatten() for it in weights])


dist.init_process_group("gloo")
ddp = nn.parallel.DistributedDataParallel
for wrap in (ddp, functools.partial(ddp, gradient_as_bucket_view=True), sharded):
    assert torch.equal(train(wrap, None), train(wrap, lowtide.Budget("min", disk=sys.argv[1])))
dist.destroy_process_group()
