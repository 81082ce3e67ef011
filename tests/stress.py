"""Interrupts steps at random moments, and trains beside other threads. `make stress` runs it.

The test suite runs the same steps, with an interrupt planted at each moment in turn.
"""

import argparse
import collections
import contextlib
import gc
import random
import signal
import sys
import threading
import time

import lowtide
import torch
from harness import Tower, outcome, pytorch_state, state_of
from torch.nn import functional


class Job:
    """A small model, and the ways of training it. None of them has a `with` block of PyTorch's,
    which an interrupt could leave open without lowtide's help."""

    WAYS = ("marked", "attached", "checkpoint", "chunked", "profile", "audit")

    def __init__(self, way):
        self.tower, self.x = Tower(1, 8), torch.randn(64, 8)
        self.budget, self.way = lowtide.Budget(extra="min"), way
        self.expected = outcome(self.train, "plain")

    def surrounded(self):
        return (
            self.budget.attach(self.tower) if self.way == "attached" else contextlib.nullcontext()
        )

    def train(self, way=None):
        for weight in self.tower.parameters():
            weight.grad = None
        self.step(way or self.way)
        return state_of(self.tower)

    def step(self, way):
        if way == "checkpoint":
            lowtide.checkpoint(self.tower, self.x).backward()
        elif way == "chunked":
            lowtide.chunked(lambda x: self.tower(x).expand(64))(self.x)[0].backward()
        elif way in ("plain", "attached"):
            self.tower.train_on(self.x)
        else:
            with self.budget if way == "marked" else getattr(lowtide, way)():
                self.tower.train_on(self.x)

    def damage(self, before):
        """What is wrong after an interrupt, if anything."""
        if self.way == "attached":
            # Nothing tells an unmarked step of an exception between its forward and its backward.
            self.train()
        now = pytorch_state()
        if changed := [name for name in before if before[name] != now[name]]:
            return f"it left {changed}"
        return None if outcome(self.train) == self.expected else "the next step differs"


def interrupts(count):
    """How each of `count` signals arrived."""
    seen, fired = collections.Counter(), []

    def interrupt(number, frame):
        fired.append(number)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    for way in Job.WAYS:
        job, done = Job(way), seen.total()
        with job.surrounded():
            job.train()
            before, started = pytorch_state(), time.perf_counter()
            job.step(way)
            seconds = time.perf_counter() - started
            while seen.total() < done + count / len(Job.WAYS):
                fired.clear()
                arrived = "nothing"
                try:
                    try:
                        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, seconds))
                        job.step(way)
                    finally:
                        signal.setitimer(signal.ITIMER_REAL, 0)
                except BaseException as error:
                    arrived = type(error).__name__
                if fired:
                    damage = job.damage(before)
                    seen[f"{way}: {arrived}, and {damage}" if damage else arrived] += 1
    return seen


def beside_threads(is_done):
    """Trains until `is_done(steps)`. Returns what went wrong, and how much was replayed."""
    device, draws, faults, stop = torch.get_default_device(), [], [], threading.Event()
    other = Tower(1, 16).eval()

    def draw():
        draws.append(int(torch.randint(2**62, (), device=device)))
        # Pauses let replayable draws through, which must not be rewound either.
        time.sleep(0.3 if len(draws) % 200 == 0 else 2e-4)

    def evaluate():
        with torch.no_grad():
            x = torch.ones(16, 16, device=device)
            functional.cross_entropy(x * other(x), x.argmax(1))

    def repeat(work):
        try:
            while not stop.is_set():
                work()
        except Exception as error:
            faults.append(repr(error))

    threads = [threading.Thread(target=repeat, args=[work]) for work in (draw, evaluate)]
    tower, budget, steps, replayed = Tower(4), lowtide.Budget(extra="min"), 0, 0
    for thread in threads:
        thread.start()
    try:
        while not is_done(steps):
            with budget:
                tower.train_on(torch.randn(512, 64))
            steps, replayed = steps + 1, replayed + budget.last.recomputed_ops
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    return faults + ["a repeated draw"] * (len(draws) - len(set(draws))), replayed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interrupts", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    # Each profile scans the heap, and the imported libraries are most of it.
    gc.freeze()
    with contextlib.nullcontext() if args.device == "cpu" else torch.device(args.device):
        seen = interrupts(args.interrupts)
        print("interrupts:", dict(seen), flush=True)
        end = time.monotonic() + args.seconds
        faults, replayed = beside_threads(lambda steps: time.monotonic() > end)
    print(f"beside threads: {replayed} ops replayed; faults: {collections.Counter(faults)}")
    return int(bool(faults or seen.keys() - {"KeyboardInterrupt"}))


if __name__ == "__main__":
    sys.exit(main())
