"""PyTorch's own instruments, so that the demo and the check do not mark their own work."""

import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch


def growth(step: Callable[[], None], device: torch.device) -> int:
    """How far memory rises during `step` above what was live before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    return _sampled(step) if device.type == "mps" else _profiled(step)


def stall_stream() -> None:
    """Keeps the current CUDA stream busy for some 50 ms, so that a missing wait for it shows."""
    torch.cuda._sleep(100_000_000)


def _profiled(step: Callable[[], None]) -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [torch.profiler.ProfilerActivity.CPU]
    run: Any
    with torch.profiler.profile(activities=activities, profile_memory=True) as run:
        step()
    events = [it for it in run.profiler.kineto_results.events() if it.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((int(event.nbytes()) for event in events), initial=0))


def _sampled(step: Callable[[], None]) -> int:
    """MPS keeps no peak, so another thread looks often."""
    samples, finished = [torch.mps.current_allocated_memory()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.0005):
            samples.append(torch.mps.current_allocated_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        step()
    finally:
        finished.set()
        watcher.join()
    return max(samples) - samples[0]
