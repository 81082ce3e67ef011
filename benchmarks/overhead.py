"""Host time for a step of tiny ops, where recording is all the cost there is.

usage: python overhead.py
"""

import functools

import race
import torch
from frontier import HEAVY_OPS, Step, budgeted, checkpointed
from meter import peak_bytes
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from workloads import Workload

WARM_UP, ROUNDS = 5, 60


def tiny_encoder() -> Workload:
    layers = [torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(24)]
    model, x = torch.nn.Sequential(*layers), torch.randn(2, 16, 16)
    return Workload(model, lambda: model(x).square().mean(), list(layers))


def steps_of(work: Workload) -> dict[str, Step]:
    def plain() -> None:
        work.loss().backward()

    plain()
    keep_heavy = functools.partial(create_selective_checkpoint_contexts, HEAVY_OPS)
    return {
        "plain": plain,
        "selective checkpointing": checkpointed(work, len(work.blocks), context_fn=keep_heavy),
        "lowtide at 60%": budgeted(work, int(0.6 * peak_bytes(plain))),
        "lowtide, step fits": budgeted(work, 2**30),
    }


def main() -> None:
    torch.set_num_threads(1)
    steps = steps_of(tiny_encoder())
    for step in steps.values():
        for _ in range(WARM_UP):
            step()
    times = dict(zip(steps, race.seconds_of(list(steps.values()), ROUNDS), strict=True))
    for name, seconds in times.items():
        share = seconds / times["selective checkpointing"]
        print(f"{name:24} {1000 * seconds:6.1f} ms  {share:.2f} of selective checkpointing's")


if __name__ == "__main__":
    main()
