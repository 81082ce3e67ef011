"""Trains a model for a few steps in one way, and measures each step."""

import contextlib
import ctypes
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import lowtide
from lowtide import _native
from lowtide._check import evidence, machine, models
from lowtide._torch import peaks

Context = contextlib.AbstractContextManager[Any]
GENERATOR, AT_THE_END = "the generator's state", " at the end"


@dataclass(frozen=True)
class Job:
    """A model and how it is trained. Every run builds it afresh, from the same seed."""

    target: machine.Target
    model: Callable[[], nn.Module]
    autocast: bool = False

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        with self.target.device:
            return self.model()

    def backward(self, model: nn.Module) -> torch.Tensor:
        with torch.autocast(self.target.device.type, torch.bfloat16, enabled=self.autocast):
            loss: torch.Tensor = model()
        loss.backward()
        return loss.detach()

    def gradients(self) -> torch.Tensor:
        """Those of the first step."""
        self.backward(model := self.build())
        return flat_gradients(model)


@dataclass
class Run:
    steps: list[evidence.Step] = field(default_factory=list)
    # A digest of each loss and gradient, and of the final weights, buffers and generator state.
    digests: dict[str, bytes] = field(default_factory=dict)

    @property
    def peak_bytes(self) -> int:
        """The first step is left out, because it makes workspaces that then stay."""
        return max(step.peak_bytes for step in self.steps[1:])

    def first_difference(self, other: "Run") -> str | None:
        return next((it for it in self.digests if other.digests.get(it) != self.digests[it]), None)

    def note(self, suffix: str, tensors: Iterable[tuple[str, torch.Tensor | None]]) -> None:
        self.digests |= {f"{name}{suffix}": _digest(it) for name, it in tensors if it is not None}


def train(
    job: Job,
    model: nn.Module,
    run: Run,
    steps: int,
    budget: lowtide.Budget | None = None,
    digests: bool = True,
) -> Run:
    """Adds to `run` as it goes, so that the steps before an exception are not lost."""
    device, optimizer = job.target.device, torch.optim.AdamW(model.parameters(), lr=1e-4)
    for number in range(1, steps + 1):
        optimizer.zero_grad()
        step, loss = _measure(job, model, budget)
        run.steps.append(step)
        if digests:
            gradients = [(f"{name}.grad", it.grad) for name, it in model.named_parameters()]
            run.note(f" at step {number}", [("the loss", loss), *gradients])
        optimizer.step()
    if digests:
        module = torch if device.type == "cpu" else torch.get_device_module(device)
        generator = (GENERATOR, module.get_rng_state())
        run.note(AT_THE_END, [*model.state_dict().items(), generator])
    return run


def plain(job: Job) -> Run:
    run = train(job, model := job.build(), Run(), job.target.steps)
    gradients = flat_gradients(model)
    if not (gradients.isfinite().all() and gradients.any()):
        raise evidence.Skip("with no budget, the gradients are zero or not finite", "failed")
    return run


def checkpointed(job: Job) -> Run:
    models.set_checkpointing(model := job.build(), True)
    return train(job, model, Run(), job.target.steps, digests=False)


def flat_gradients(model: nn.Module) -> torch.Tensor:
    return torch.cat([it.grad.cpu().flatten() for it in model.parameters() if it.grad is not None])


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """JSON has no infinity, so a result that is not finite counts as merely far off."""
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    return float(error.nan_to_num(nan=1e6, posinf=1e6))


def _measure(
    job: Job, model: nn.Module, budget: lowtide.Budget | None
) -> tuple[evidence.Step, torch.Tensor]:
    step, losses, device = evidence.Step(), [], job.target.device

    def work() -> None:
        with budget or contextlib.nullcontext():
            losses.append(job.backward(model))

    def timed() -> None:
        step.seconds = machine.seconds(work, device)

    with evidence.catching_warnings() as step.warnings:
        step.peak_bytes = peaks.growth(timed, device)
    if device.type == "cuda":
        step.max_memory_allocated = torch.cuda.max_memory_allocated(device)
    if budget is not None and (report := budget.last) is not None:
        step.reported_peak_bytes, step.recomputed_ops = report.peak_bytes, report.recomputed_ops
        step.predicted_slowdown = _native.check.predicted_slowdown(report)
    return step, losses[0]


def _digest(tensor: torch.Tensor) -> bytes:
    """Of the bytes, so that it tells -0 from 0, and needs no NumPy."""
    host = tensor.detach().cpu().contiguous()
    return hashlib.sha256(ctypes.string_at(host.data_ptr(), host.nbytes)).digest()
