"""Two gloo ranks with unequal chunk counts: the manual's recipe under DDP, and then FSDP2."""

import copy
import re
from pathlib import Path

import lowtide
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

manual = (Path(__file__).parents[2] / "docs" / "chunked.md").read_text()
recipe = {}
exec(re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1], recipe)

dist.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).double()
net.register_buffer("broadcast_at_each_forward", torch.ones(3))
whole, (queries, keys) = copy.deepcopy(net), torch.randn(2, 37, 8, dtype=torch.double)
nn.functional.cross_entropy(whole(queries) @ whole(keys).T, torch.arange(37)).backward()

ddp, reductions = nn.parallel.DistributedDataParallel(net), []


def counting_hook(state, bucket):
    reductions.append(bucket.index())
    return allreduce_hook(None, bucket)


ddp.register_comm_hook(None, counting_hook)
mine = slice(0, 7) if dist.get_rank() == 0 else slice(7, None)
encode = lowtide.chunked(ddp, size=4)
for step in range(1, 4):
    net.zero_grad()
    recipe["contrastive_loss"](encode(queries[mine]), encode(keys[mine])).backward()
    assert reductions == [0] * step
    for found, expected in zip(net.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, rtol=1e-9, atol=1e-12)
print(f"{encode.last.chunks} chunks\n", end="", flush=True)

sharded = copy.deepcopy(whole)
for unit in (sharded[0], sharded):
    fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
for fn, size in (sharded, 4), (lambda rows: sharded(rows), "auto"):
    with pytest.raises(ValueError, match="different numbers of chunks"), lowtide.Budget("min"):
        lowtide.chunked(fn, size)(queries[mine])
mine = slice(0, 18) if dist.get_rank() == 0 else slice(18, None)
encode = lowtide.chunked(sharded, size=4)
for _ in range(2):
    sharded.zero_grad()
    recipe["contrastive_loss"](encode(queries[mine]), encode(keys[mine])).backward()
    for found, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(found.grad.full_tensor(), expected.grad, rtol=1e-9, atol=1e-12)
# Gloo's thread aborts the process if it is still in the hook's callback when Python exits.
dist.barrier()
dist.destroy_process_group()
