"""Runs one job plainly, with torch's checkpoint and under a budget, and compares the runs."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest import mock

import torch

import lowtide
from lowtide import _native
from lowtide._check import evidence, training
from lowtide._check.training import Job, Run

# Atomic additions often land in the same order twice, so a difference is blamed on lowtide only
# after this many further plain runs agree as well.
_FURTHER_PLAIN_RUNS = 4

# Given the peaks of the plain and checkpointed runs, yields a budget and the growth it may allow.
Policy = Callable[
    [torch.device, int, int | None],
    contextlib.AbstractContextManager[tuple[lowtide.Budget, int | None]],
]


def forcing_replay(is_on: bool) -> training.Context:
    return mock.patch.dict(os.environ, LOWTIDE_FORCE_REPLAY=str(int(is_on)))


@contextlib.contextmanager
def limited(
    device: torch.device, plain: int, checkpoint: int | None
) -> Iterator[tuple[lowtide.Budget, int | None]]:
    if not plain:
        raise evidence.Skip("PyTorch's meter sees no memory here", "failed")
    limit = _native.check.limit_for(plain, checkpoint)
    with forcing_replay(False):
        yield lowtide.Budget(extra=limit, device=device), limit


@contextlib.contextmanager
def forced(
    device: torch.device, plain: int, checkpoint: int | None
) -> Iterator[tuple[lowtide.Budget, int | None]]:
    """Recomputes everything that can be recomputed, where a limit would leave that to chance."""
    with forcing_replay(True):
        yield lowtide.Budget(extra="min", device=device), None


@dataclass(frozen=True)
class Trial:
    job: Job
    policy: Policy = limited
    # Surrounds the runs that have no budget.
    unbudgeted: Callable[[], training.Context] = evidence.plain_pytorch
    first_step_searches: bool = False
    compares_meters: bool = False

    def run(self) -> evidence.Trained:
        """With default settings, and again in deterministic mode if the plain runs differ."""
        trained = evidence.Trained(self._compare())
        if trained.default.plain_difference is not None:
            try:
                with deterministic():
                    trained.deterministic = self._compare()
            except evidence.Skip as skip:
                trained.obstacle = str(skip)
        return trained

    def _plain(self) -> Run:
        with self.unbudgeted():
            return training.plain(self.job)

    def _checkpointed(self) -> Run:
        """It is only a yardstick, so the case goes on without it."""
        with contextlib.suppress(Exception), self.unbudgeted():
            return training.checkpointed(self.job)
        return Run()

    def _compare(self) -> evidence.Comparison:
        job, device = self.job, self.job.target.device
        first, second, checkpointed = self._plain(), self._plain(), self._checkpointed()
        yardstick = checkpointed.peak_bytes if checkpointed.steps else None
        ours, error, ran_out = Run(), None, False
        with evidence.plain_pytorch():
            model = job.build()
        with self.policy(device, second.peak_bytes, yardstick) as (budget, limit):
            try:
                training.train(job, model, ours, job.target.steps, budget)
            except Exception as raised:
                error = evidence.describe(raised)
                ran_out = isinstance(raised, lowtide.BudgetError)
                ran_out |= evidence.is_out_of_memory(raised)
        # These can be judged even where atomic additions leave no one result to equal.
        if error is None and not training.flat_gradients(model).isfinite().all():
            error = "lowtide's gradients are not finite"
        generator = training.GENERATOR + training.AT_THE_END
        if (
            error is None
            and first.digests[generator] == second.digests[generator] != ours.digests[generator]
        ):
            error = "lowtide leaves the generator in another state"
        del model, budget
        if ran_out:
            self._plain()  # If another process has taken the memory since, this skips the case.
        plain_difference = first.first_difference(second)
        difference = None if error else first.first_difference(ours)
        for _ in range(_FURTHER_PLAIN_RUNS if difference else 0):
            plain_difference = plain_difference or first.first_difference(self._plain())
        return evidence.Comparison(
            plain=second.steps,
            checkpoint=checkpointed.steps,
            lowtide=ours.steps,
            plain_difference=plain_difference,
            difference=difference,
            error=error,
            limit_bytes=limit,
            peaks_are_sampled=device.type == "mps",
            first_step_searches=self.first_step_searches,
            compares_meters=self.compares_meters,
        )


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Strict, because with `warn_only` the attention kernels keep their atomic additions."""
    before = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warned_only)
