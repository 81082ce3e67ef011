"""`lowtide.chunked` against sentence-transformers' cached loss, on all-MiniLM-L6-v2.

usage: python contrastive.py [--batch N] [--size N] [--length N] [--rounds N]

Both get the same tokens, chunk size and seed, with dropout on, and take turns on one thread.
"""

import argparse
import contextlib
from collections.abc import Callable

import lowtide
import torch
from frontier import Step
from meter import MIB, cpu_seconds, peak_bytes
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from torch.nn import functional as F


def compare(batch: int, size: int, length: int, rounds: int) -> None:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train()
    tokens = torch.randint(1000, 20_000, (2, batch, length))
    towers = [{"input_ids": it, "attention_mask": torch.ones_like(it)} for it in tokens]
    cached = CachedMultipleNegativesRankingLoss(model, scale=20.0, mini_batch_size=size)

    def chunked(limit: int | None = None) -> Step:
        encode = lowtide.chunked(lambda features: model(features)["sentence_embedding"], size)
        budget = lowtide.Budget(extra=limit) if limit else contextlib.nullcontext()

        def step() -> None:
            with budget:
                queries, keys = (F.normalize(encode(features)) for features in towers)
                F.cross_entropy(20 * queries @ keys.T, torch.arange(batch)).backward()

        return step

    def fresh(meter: Callable[[Step], float], step: Step) -> float:
        model.zero_grad()
        torch.manual_seed(0)
        return meter(step)

    # Each is made anew for its turn, since lowtide's caching pool would serve the peer too.
    steps = {
        "cached loss": lambda: lambda: cached(towers, None).backward(),
        "chunked": chunked,
        "chunked, 4 times the memory": lambda: chunked(4 * int(peaks["chunked"])),
    }
    peaks, errors, times, expected = {}, {}, dict.fromkeys(steps, float("inf")), None
    for _ in range(rounds):
        for name, make in steps.items():
            step = make()
            peaks[name] = fresh(peak_bytes, step)
            times[name] = min(times[name], fresh(cpu_seconds, step))
            del step
            weights = [it for it in model.parameters() if it.grad is not None]
            found = torch.cat([it.grad.flatten() for it in weights])
            expected = found if expected is None else expected
            errors[name] = (found - expected).norm() / expected.norm()
    for name in steps:
        print(
            f"{name:28} {peaks[name] / MIB:4.0f} MiB {times[name]:6.2f} s"
            f" {times[name] / times['cached loss']:.2f}  gradients off by {errors[name]:.0e}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"batch": 256, "size": 32, "length": 32, "rounds": 3}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    compare(**vars(parser.parse_args()))
