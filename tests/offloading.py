"""A model that is mostly weights, and a training loop, for the tests of offloading."""

import contextlib
import gc

import lowtide
import torch
from harness import MIB, ON_CPU, Plain, outcome
from lowtide import _native
from torch import nn, optim


class Net(nn.Module):
    """Its weights take 6 MiB."""

    def __init__(self, is_tied=True, depth=24):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(depth))
        self.head = nn.Linear(256, 256)
        if is_tied:
            self.head.weight = self.layers[0].weight

    def forward(self, rows=32):
        x = torch.randn(rows, 256)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(x).square().mean()


def is_offloaded(tensor):
    return _native.offload.is_offloaded(tensor.untyped_storage().data_ptr())


def in_use():
    gc.collect()
    if not ON_CPU:
        return torch.cuda.memory_allocated()
    with lowtide.Budget("min") as empty:
        pass
    return empty.last.peak_bytes


def tight(tiers):
    """Makes a budget with less room than `Net`'s weights take. A GPU leaves 4 MiB unused."""
    limit = in_use() + int((3 if ON_CPU else 5.9) * MIB)
    return lambda: lowtide.Budget(limit, **tiers)


def train(model, optimizer, block, steps=3, micro_batches=1, rows=32, scales=False, after=None):
    scaler = torch.amp.GradScaler(torch.get_default_device().type, enabled=scales)
    schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(steps):
        with block:
            for _ in range(micro_batches):
                scaler.scale(model(rows)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        schedule.step()
        if after:
            after()


def assert_offloads(tiers, optimizer=optim.AdamW, attaches=False, averages=False, **options):
    """Weights and state are the plain run's, and on CUDA its own meter stays below the limit."""
    make, budgets = tight(tiers), []

    def run(has_budget):
        model = Net()
        average = optim.swa_utils.AveragedModel(model) if averages else None
        after = averages and (lambda: average.update_parameters(model))
        own, block = optimizer(model.parameters()), contextlib.nullcontext()
        with contextlib.ExitStack() as stack:
            if has_budget:
                budgets.append(make())
                block = block if attaches else budgets[0]
                stack.enter_context(
                    budgets[0].attach(model) if attaches else contextlib.nullcontext()
                )
            if not ON_CPU:
                torch.cuda.reset_peak_memory_stats()
            train(model, own, block, after=after, **options)
        if has_budget and not (ON_CPU or averages):
            assert torch.cuda.max_memory_allocated() <= budgets[0].last.limit_bytes
        return model.state_dict(), own.state_dict()["state"], averages and average.state_dict()

    Plain(run, False).assert_matches(outcome(run, True))
    assert budgets[0].last.host_bytes + budgets[0].last.disk_bytes > 6 * MIB
    return budgets[0]
