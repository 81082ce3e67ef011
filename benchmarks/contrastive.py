"""`lowtide.chunked` against sentence-transformers' cached loss, on all-MiniLM-L6-v2.

usage: python contrastive.py [--batch N] [--size N] [--length N] [--rounds N]

Both get the same tokens, chunk size and seed, with dropout on, and run at once on one core.
"""

import argparse
import contextlib

import lowtide
import torch
from frontier import Step
from meter import MIB, peak_bytes
from race import seconds_of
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

    def fresh(step: Step) -> Step:
        def run() -> None:
            model.zero_grad()
            torch.manual_seed(0)
            step()

        return run

    steps, peaks, gradients = {}, {}, {}

    def add(name: str, step: Step) -> None:
        steps[name] = fresh(step)
        steps[name]()  # `chunked` checks its rows in the first steps, and a budget plans.
        model.zero_grad()
        peaks[name] = peak_bytes(steps[name])
        weights = [it for it in model.parameters() if it.grad is not None]
        gradients[name] = torch.cat([it.grad.flatten() for it in weights])

    add("cached loss", lambda: cached(towers, None).backward())
    add("chunked", chunked())
    add("chunked, 4 times the memory", chunked(4 * peaks["chunked"]))
    times, expected = seconds_of(list(steps.values()), rounds), gradients["cached loss"]
    for name, seconds in zip(steps, times, strict=True):
        error = (gradients[name] - expected).norm() / expected.norm()
        print(
            f"{name:28} {peaks[name] / MIB:4.0f} MiB {seconds:6.2f} s"
            f" {seconds / times[0]:.2f}  gradients off by {error:.0e}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"batch": 256, "size": 32, "length": 32, "rounds": 2}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    compare(**vars(parser.parse_args()))
