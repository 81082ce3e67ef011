"""The allocator model and the snapshot reader against PyTorch's real allocator.

    MOCK_CUDA_BYTES=1073741824 tests/mockgpu/run python tests/mockgpu/allocator.py [SEEDS]

`test_allocator_model.py` runs this. Each setting gets a forked process with a new allocator.
"""

import ctypes
import json
import os
import pickle
import random
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from lowtide._native import files

MIB = 1 << 20
CAPACITY = int(os.environ["MOCK_CUDA_BYTES"])
MOCK = ctypes.CDLL(None)
SETTINGS = [
    "",
    "expandable_segments:True",
    "max_split_size_mb:21",
    "max_split_size_mb:64,max_non_split_rounding_mb:48",
    "large_segment_size_mb:33",
    "large_segment_size_mb:32,max_split_size_mb:64",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[2:8,8:2,32:4,>:1]",
    "roundup_power2_divisions:[4:2,16:16,>:4],expandable_segments:True",
    "per_process_memory_fraction:0.7",
    "garbage_collection_threshold:0.5",
    "garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
    "garbage_collection_threshold:0.3,per_process_memory_fraction:0.8,max_split_size_mb:100",
    "expandable_segments:True,large_segment_size_mb:12",
    "expandable_segments:True,max_split_size_mb:64",
    "expandable_segments:True,per_process_memory_fraction:0.8,garbage_collection_threshold:0.5",
]


def random_size(rng):
    if rng.random() < 0.15:
        return rng.choice([512, MIB, 2 * MIB, 10 * MIB, 19 * MIB, 64 * MIB]) + rng.randint(-1, 1)
    return rng.randint(1, rng.choice([4096, MIB, 12 * MIB, 40 * MIB, 250 * MIB]))


class Real:
    """The real allocator, with the model's interface."""

    def __init__(self):
        self.streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]

    def alloc(self, size, stream):
        with torch.cuda.stream(self.streams[stream]):
            try:
                return torch.empty(size, dtype=torch.uint8, device="cuda")
            except torch.OutOfMemoryError:
                return None

    def reset(self, capacity):
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        MOCK.mock_set_capacity(ctypes.c_size_t(capacity))
        torch.cuda.reset_peak_memory_stats()

    def stats(self, which):
        stats = torch.cuda.memory_stats_as_nested_dict()
        return tuple(stats[key]["all"][which] for key in ("allocated_bytes", "reserved_bytes"))


def agree_at_every_step(real, settings, seed):
    """Returns the number of refusals."""
    real.reset(CAPACITY)
    # The other stream never finishes, so only a release of the cache ends a deferred free.
    MOCK.mock_events_busy(1)
    model, rng, live, refusals = files.Allocator(settings, CAPACITY), random.Random(seed), [], 0
    for step in range(600):
        choice = rng.random()
        if choice < 0.01:
            torch.cuda.empty_cache()
            model.empty_cache()
        elif choice < 0.45 and live:
            tensor, address = live.pop(rng.randrange(len(live)))
            deferred = rng.random() < 0.05
            if deferred:
                tensor.record_stream(real.streams[2])
            model.free(address, deferred)
        else:
            request = random_size(rng), int(rng.random() < 0.25)
            tensor, address = real.alloc(*request), model.alloc(*request)
            assert (tensor is None) == (address is None), (seed, step)
            refusals += tensor is None
            live += [] if tensor is None else [(tensor, address)]
        tensor = None
        assert model.levels() == real.stats("current"), (seed, step)
    MOCK.mock_events_busy(0)
    return refusals


def run_program(real, seed, capacity, start=None):
    """A fixed sequence of requests. Returns the peaks since `start`, or None if out of memory."""
    real.reset(capacity)
    rng, live = random.Random(seed), []
    for step in range(300):
        if step == start:
            torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
            torch.cuda.reset_peak_memory_stats()
        choice = rng.random()
        if choice < 0.01:
            torch.cuda.empty_cache()
        elif choice < 0.45 and live:
            live.pop(rng.randrange(len(live)))
        else:
            live.append(real.alloc(random_size(rng), int(rng.random() < 0.25)))
            if live[-1] is None:
                return None
    if start is not None:
        real.snapshot = torch.cuda.memory._snapshot()
        torch.cuda.memory._record_memory_history(None)
    return real.stats("peak")


def lowtide(*arguments):
    command = [sys.executable, "-m", "lowtide", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def agree_on_snapshots(real, seed, path):
    def peaks(answer):
        return answer["peak_active"], answer["peak_reserved"]

    def repeats(capacity, start):
        expected = run_program(real, seed, capacity, start)
        path.write_bytes(pickle.dumps(real.snapshot))
        assert peaks(lowtide("report", path)["devices"][0]) == expected, (seed, start)
        answer = lowtide("fits", path, "--capacity", capacity)
        assert answer["fits"] and peaks(answer) == expected, (seed, start)
        return answer["smallest_capacity"]

    smallest = repeats(16 << 30, start=0)
    tight = peaks(lowtide("fits", path, "--capacity", smallest))
    assert run_program(real, seed, smallest) == tight, seed
    assert run_program(real, seed, smallest - 2 * MIB) is None, seed
    # This recording begins mid-run, and holds releases that the allocator was forced to make.
    repeats(smallest, start=120)


def check(settings, seeds):
    torch._C._accelerator_setAllocatorSettings(settings)
    real = Real()
    refusals = sum(agree_at_every_step(real, settings, seed) for seed in range(seeds))
    assert refusals > 0
    # The real allocator works out its fraction once, so the capacity cannot change under it.
    if "fraction" not in settings:
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(max(1, seeds // 4)):
                agree_on_snapshots(real, seed, Path(folder, "snapshot.pickle"))
    print(f"{settings or 'defaults'}: agreed, with {refusals} refusals", flush=True)


def main(seeds):
    failed = 0
    for settings in SETTINGS:
        if os.fork() == 0:
            try:
                check(settings, seeds)
            except BaseException:
                print(f"{settings}: {traceback.format_exc()}", flush=True)
                os._exit(1)
            os._exit(0)
        failed |= os.wait()[1] != 0
    return failed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 2))
