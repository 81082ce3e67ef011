"""The peaks of full-size jobs, under checkpointing and at lowtide's floor.

usage: ../tests/mockgpu/run python peaks.py [JOB ...]

A peak is `torch.cuda.max_memory_allocated()` over three steps, with the weights and the optimizer.
Each is measured in a new process, on the mock GPU without values.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import sys
from collections.abc import Callable

import fits
import lowtide
import torch
from fits import GIB, Built

# What builds the model, with or without its own checkpointing, and the length in tokens.
JOBS: dict[str, tuple[Callable[[bool], Built], int]] = {
    "qwen-lora-8k": (functools.partial(fits.qwen, True, False), 8192),
    "llama-lora-32k": (functools.partial(fits.llama, True, False), 32768),
    "llama-full-4k": (functools.partial(fits.llama, False, False), 4096),
}
# The options of the budget. Checkpointing has none.
WAYS = {
    "checkpointing": None,
    '"min"': {},
    '"min", exact=False': {"exact": False},
    '"min", host="200GiB"': {"host": "200GiB"},
}


def show_peak(job: str, way: str) -> None:
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(900 * GIB))
    (build, length), options = JOBS[job], WAYS[way]
    model, loss = build(options is None)
    budget = contextlib.nullcontext() if options is None else lowtide.Budget("min", **options)
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], fused=True)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        with budget:
            loss(length).backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = sum(it.nbytes for it in model.parameters()) / GIB
    peak = torch.cuda.max_memory_allocated() / GIB
    host = f", and {budget.last.host_bytes / GIB:.0f} on the host" if "host" in way else ""
    print(f"{job} ({weights:.1f} GiB of weights), {way}: {peak:.1f} GiB{host}", flush=True)


if __name__ == "__main__":
    fits.prepare(is_expandable=False)
    for job in sys.argv[1:] or JOBS:
        for way in WAYS:
            trial = multiprocessing.get_context("fork").Process(target=show_peak, args=(job, way))
            trial.start()
            trial.join()
            if trial.exitcode:
                raise SystemExit(f"{job}, {way}, failed; its traceback is above")
