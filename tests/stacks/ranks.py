"""DDP and FSDP2 on two gloo ranks. Their batches differ in size, so they plan differently."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from common import Block, report, tower
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


class Centred(nn.Module):
    """Both kinds of collective, in forward. Replaying one would hang, or give other values."""

    def forward(self, x):
        mean = x.detach().mean(0)
        dist.all_reduce(mean)
        return (x - mean) * functional.all_reduce(x.detach().std(0), "sum", dist.group.WORLD)


def run(name, wrap, forwards=1):
    torch.manual_seed(0)
    model = wrap(tower())
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())

    def train():
        for batches in torch.randn(3, forwards, 1024 + 512 * dist.get_rank(), 64):
            sum(model(batch).float().square().mean() for batch in batches).backward()
            optimizer.step(), optimizer.zero_grad()

    report(name, train, model)


def ddp(model):
    model.insert(3, Centred()).insert(5, nn.BatchNorm1d(64))
    return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model, nested=False, **options):
    blocks = [it for it in model if isinstance(it, Block)]
    inner = [it.up for it in blocks[::2]] if nested else []
    for unit in (*inner, *blocks, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


class Routed(Block):
    """Computes an auxiliary loss after its output, so that its backward comes first."""

    def forward(self, x):
        hidden = self.up(self.norm(x)).tanh()
        output = x + self.down(hidden)
        self.auxiliary = (hidden[:, :8] * 2).sin().mean()
        return output


class WithAuxiliaryLoss(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + self[2].auxiliary


def routed(model):
    return fsdp(WithAuxiliaryLoss(*model.insert(2, Routed())))


class Language(nn.Module):
    """Its logits are most of its memory, and its head is its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.block = nn.Embedding(4001, 64), Block()
        self.head = nn.Linear(64, 4001, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens)))


def run_language(name, wrap):
    torch.manual_seed(0)
    model = wrap(Language())
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for tokens in torch.randint(4001, (3, 512 + 256 * dist.get_rank())):
            nn.functional.cross_entropy(model(tokens).float() / 8, tokens.roll(1)).backward()
            optimizer.step(), optimizer.zero_grad()

    report(name, train, model)


def sharded(model):
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


dist.init_process_group("gloo")
mesh, half = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16)
run("DDP", ddp)
run("FSDP2", fsdp)
run("FSDP2, nested, in bf16", lambda model: fsdp(model, nested=True, mp_policy=half))
run("FSDP2, two forwards", fsdp, forwards=2)
run("FSDP2, an auxiliary loss", routed)
run_language("DDP, tiled", nn.parallel.DistributedDataParallel)
run_language("FSDP2, tiled", sharded)
dist.destroy_process_group()
