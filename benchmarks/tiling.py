"""A language model's head and loss: lowtide's tiling beside the usual ways to avoid the logits.

usage: python tiling.py [--rows N] [--width N] [--vocabulary N] [--rounds N]

The exact form gets 0.4 of the plain peak as its limit, and `exact=False` gets the peak of each peer
in turn, plus 1%. A limit that is out of reach gives way to the floor. All variants run on one
thread, and `race.py` says how they are timed.
"""

import argparse
import contextlib
from collections.abc import Callable

import lowtide
import race
import torch
import torch.nn.functional as F
from frontier import SLACK, Step
from meter import MIB, peak_bytes
from torch.utils.checkpoint import checkpoint

CHUNK = 256


def compare(rows: int, width: int, vocabulary: int, rounds: int, is_trained: bool) -> None:
    hidden = torch.randn(rows, width, requires_grad=True)
    head = torch.nn.Linear(width, vocabulary, bias=False).requires_grad_(is_trained)
    labels = torch.randint(vocabulary, (rows,))
    leaves = [it for it in (hidden, head.weight) if it.requires_grad]

    def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden), labels, reduction="sum")

    def plain() -> torch.Tensor:
        return summed(hidden, labels)

    def chunked() -> torch.Tensor:
        pairs = zip(hidden.split(CHUNK), labels.split(CHUNK), strict=True)
        return torch.stack([checkpoint(summed, *it, use_reentrant=False) for it in pairs]).sum()

    def fused() -> torch.Tensor:
        options = torch.nn.LinearCrossEntropyOptions()
        return F.linear_cross_entropy(hidden, head.weight, labels, reduction="sum", options=options)

    def add(name: str, loss: Callable[[], torch.Tensor], budget: lowtide.Budget | None) -> None:
        def step() -> list[torch.Tensor]:
            with budget or contextlib.nullcontext():
                (loss() / rows).backward()
            # A step that began by freeing the last one's gradients would seem that much smaller.
            found = [it.grad for it in leaves]
            for leaf in leaves:
                leaf.grad = None
            return found

        steps[name], peaks[name] = step, max(peak_bytes(step) for _ in range(2))
        gradients[name] = torch.cat([it.flatten() for it in step()])

    def add_budget(name: str, limit: float, exact: bool) -> None:
        try:
            add(name, plain, lowtide.Budget(extra=limit, exact=exact))
        except lowtide.BudgetError as error:
            for leaf in leaves:
                leaf.grad = None
            add(f"{name} (its floor)", plain, lowtide.Budget(extra=error.floor_bytes, exact=exact))

    steps: dict[str, Step] = {}
    peaks, gradients = {}, {}
    add("plain", plain, None)
    add_budget("lowtide", 0.4 * peaks["plain"], exact=True)
    peers = {"checkpointed chunks": chunked}
    if hasattr(F, "linear_cross_entropy"):
        peers["linear_cross_entropy"] = fused
    for name, loss in peers.items():
        add(name, loss, None)
        add_budget(f"exact=False, beside {name}", SLACK * peaks[name], exact=False)

    print(f"{rows} x {width} x {vocabulary}, with a {'trained' if is_trained else 'frozen'} head")
    times = dict(zip(steps, race.seconds_of(list(steps.values()), rounds), strict=True))
    for name, found in gradients.items():
        error = (found - gradients["plain"]).norm() / gradients["plain"].norm()
        bits = f"off by {error:.0e}" if error else "identical"
        ratio = times[name] / times["plain"]
        print(f"  {name:52} {peaks[name] / MIB:6.1f} MiB {ratio:5.2f}  {bits}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"rows": 2048, "width": 1024, "vocabulary": 16000, "rounds": 2}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for is_trained in (False, True):
        compare(**vars(parser.parse_args()), is_trained=is_trained)
