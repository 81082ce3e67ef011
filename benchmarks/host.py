"""What a GPU step costs its host: kernel launches and CPU time, on the mock GPU.

usage: [LOWTIDE_NO_HOOK=1] tests/mockgpu/run python benchmarks/host.py [--small]

Twelve BERT-base layers on 16 x 512 tokens in bfloat16. A fast GPU finishes this step about as soon
as the host has queued it. The ways take turns, and each keeps its best time. The predicted slowdown
is that of the device and the host together; for the `--small` model, the host is all that counts.
"""

import argparse
import contextlib
import ctypes
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import lowtide
import torch
from meter import MIB
from torch import nn
from torch.utils.checkpoint import checkpoint

WARM_UP, TURNS = 5, 30


@dataclass
class Row:
    seconds: float
    launches: int
    peak: int


class Encoder:
    def __init__(self, width: int, length: int) -> None:
        options = {"batch_first": True, "activation": "gelu", "dtype": torch.bfloat16}
        with torch.device("cuda"):
            layers = (
                nn.TransformerEncoderLayer(width, 12, 4 * width, **options) for _ in range(12)
            )
            self._layers = nn.ModuleList(layers)
            self._x = torch.zeros(16, length, width, dtype=torch.bfloat16)
        self._launches = ctypes.CDLL(None).mock_launches

    def step(
        self, budget: lowtide.Budget | None = None, call: Callable = lambda layer, h: layer(h)
    ) -> Row:
        self._layers.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before, count = torch.cuda.memory_allocated(), self._launches()
        started = time.process_time()
        with budget or contextlib.nullcontext():
            functools.reduce(
                lambda h, layer: call(layer, h), self._layers, self._x
            ).sum().backward()
        seconds = time.process_time() - started
        return Row(seconds, self._launches() - count, torch.cuda.max_memory_allocated() - before)


def main(is_small: bool) -> None:
    torch.set_num_threads(1)
    step = (Encoder(192, 256) if is_small else Encoder(768, 512)).step
    theirs = functools.partial(step, call=functools.partial(checkpoint, use_reentrant=False))
    _, plain_peak, their_peak = step(), step().peak, theirs().peak
    limits = {
        "budget, 120% of plain": 1.2 * plain_peak,
        "budget, 60% of plain": 0.6 * plain_peak,
        "budget, checkpoint's peak": 1.02 * their_peak,
    }
    budgets = {name: lowtide.Budget(extra=limit) for name, limit in limits.items()}
    ways = {
        "plain": step,
        "torch's checkpoint": theirs,
        "lowtide.checkpoint": functools.partial(step, call=lowtide.checkpoint),
        **{name: functools.partial(step, budget) for name, budget in budgets.items()},
    }
    turns = [[way() for way in ways.values()] for _ in range(WARM_UP + TURNS)][WARM_UP:]
    best = [min(rows, key=lambda row: row.seconds) for rows in zip(*turns, strict=True)]
    print(f"{'':26}{'MiB':>6}{'launches':>10}{'ms':>7}{'/ plain':>9}{'/ theirs':>9}  predicted")
    for name, row in zip(ways, best, strict=True):
        ratios = "".join(f"{row.seconds / it.seconds:9.2f}" for it in best[:2])
        predicted = f"{budgets[name].last.slowdown:+11.0%}" if name in budgets else ""
        sizes = f"{row.peak / MIB:6.0f}{row.launches:10}"
        print(f"{name:26}{sizes}{1e3 * row.seconds:7.1f}{ratios}{predicted}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a width of 192, and 256 tokens")
    main(parser.parse_args().small)
