"""Compares the times of several steps on a machine whose speed keeps changing.

Steps that take turns meet different speeds: on a shared machine, their best times can be 10% apart
by chance. Here they all run at once, as processes on one core, so each meets the same speeds.
They also begin each round together. Otherwise their runs would cover different stretches of time.
"""

import gc
import multiprocessing
import os
from collections.abc import Callable, Sequence
from typing import Any

import lowtide
import torch
from meter import user_seconds

Step = Callable[[], object]


def seconds_of(steps: Sequence[Step], rounds: int) -> list[float]:
    """The mean user CPU time of each step, over `rounds` runs. Where they cannot run at once,
    the steps take turns and each keeps its best time."""
    if not _can_share_a_core():
        print("The steps take turns, so their times are noisy.")
        turns = [[user_seconds(step) for step in steps] for _ in range(rounds)]
        return [min(times) for times in zip(*turns, strict=True)]
    context = multiprocessing.get_context("fork")
    start, seconds = context.Barrier(len(steps)), context.Array("d", len(steps))
    runners = [
        context.Process(target=_run, args=(step, index, rounds, start, seconds))
        for index, step in enumerate(steps)
    ]
    for runner in runners:
        runner.start()
    for runner in runners:
        runner.join()
    if any(runner.exitcode for runner in runners):
        raise RuntimeError("a step failed; its traceback is above")
    return [total / rounds for total in seconds[:]]


def _can_share_a_core() -> bool:
    """Only Linux pins processes to a core. And once autograd has started threads, for a GPU or
    under `torch.compile`, it refuses to run after a fork."""
    if not hasattr(os, "sched_setaffinity"):
        return False
    if (child := os.fork()) == 0:
        try:
            torch.ones((), requires_grad=True).backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _run(step: Step, index: int, rounds: int, start: Any, seconds: Any) -> None:
    gc.freeze()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    # For as long as it lives, a budget keeps lowtide's caching pool on. Every step then has the
    # same allocator.
    with lowtide.Budget(extra=2**40) as _keeps_the_pool_on:
        pass
    try:
        step()  # A new process first copies the pages that it writes.
        for _ in range(rounds):
            start.wait()
            seconds[index] += user_seconds(step)
    except BaseException:
        start.abort()  # The others must not wait for it.
        raise
