"""Estimates against PyTorch's real allocator, over its op samples. None may be too low unawares.

MOCK_CUDA_BYTES=85899345920 tests/mockgpu/run python tests/mockgpu/estimates.py [OP ...]
"""

import collections
import gc
import sys
import warnings

import lowtide
import op_samples
import torch

MIB = 2**20


def real_peak(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step(torch.device("cuda"))
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def ratios(entry, most):
    """For each sample, its estimate over its real peak, or `None` if the estimate has a doubt."""
    for dtype in (torch.float32, torch.bfloat16):
        for description, step in op_samples.steps(entry, dtype, most):
            try:
                estimate = lowtide.estimate(step, capacity="1024GiB")
                if estimate.fits is None:
                    yield None, description
                    return
                real = real_peak(step)
            except Exception:  # Growing has made the sample invalid, or it needs values.
                continue
            yield (estimate.peak_active + 2 * MIB) / (real + MIB), description


def main(names):
    counts, entries = collections.Counter(), op_samples.entries()
    gc.freeze()
    for name in names or entries:
        found = list(ratios(entries[name], 3))
        known = sorted(it for it in found if it[0] is not None)
        counts["samples"] += len(known)
        if known and known[0][0] < 0.97:
            verdict, (ratio, description) = "too low", known[0]
        elif known and known[-1][0] > 1.25:
            verdict, (ratio, description) = "high", known[-1]
        else:
            counts["unknown" if len(known) < len(found) else "close" if found else "not run"] += 1
            continue
        counts[verdict] += 1
        print(f"{name}: {verdict}, {ratio:.2f} of the real peak for {description}", flush=True)
    print(dict(counts))
    return counts["too low"] > 0


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=False):
        sys.exit(main(sys.argv[1:]))
