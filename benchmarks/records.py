"""The host memory that records take, which no limit counts.

usage: python records.py

A long loop of small ops runs in a process of its own, whose resident memory the system reports.
"""

import contextlib
import multiprocessing

import lowtide
import torch
from meter import MIB, resident_growth

OPS = 200_000


def growth(limit: str | None) -> int:
    torch.set_num_threads(1)
    budget = lowtide.Budget(extra=limit) if limit else contextlib.nullcontext()

    def step() -> None:
        with budget:
            x = torch.randn(1024, requires_grad=True)
            for _ in range(OPS):
                x = x.sin()
            x.sum().backward()

    return resident_growth(step)


if __name__ == "__main__":
    for limit in (None, "100MiB"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"{limit or 'plain':6} grows by {pool.apply(growth, (limit,)) / MIB:4.0f} MiB")
