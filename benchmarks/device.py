"""Wall time and peak memory on a device: plain, torch's checkpoint and budgets, at full size.

usage: python benchmarks/device.py {bert,llama} [--device cuda] [--tiny] [--json]

The models are built from their published sizes in plain PyTorch, with random weights. They train
with AdamW under bfloat16 autocast. Time and peak are those of forward and backward. It exits with 1
if a budget passes its limit.
"""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import lowtide
from lowtide._check import evidence, machine, models, training
from lowtide._check.models import Shape

MIB = 2**20
MODELS = {
    "bert": (models.Bert, Shape(12, 768, 3072, 12, vocabulary=30522, batch=32, length=512)),
    "llama": (models.Llama, Shape(16, 2048, 8192, 32, 128256, batch=2, length=2048, group=4)),
}
TINY = {"layers": 6, "width": 32, "hidden": 128, "heads": 4, "vocabulary": 64, "length": 16}
# The first step of a budget has no plan, and the second makes one.
WARM_UP = 2


@dataclass
class Row:
    way: str
    limit_bytes: int | None = None
    # Like the limit, this is growth above the weights and the optimizer's state.
    peak_bytes: int | None = None
    max_memory_allocated: int | None = None
    seconds: float | None = None
    slowdown: float | None = None
    predicted_slowdown: float | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    error: str | None = None

    def text(self) -> str:
        if self.error is not None:
            return f"{self.way:28} {self.error}"
        sizes = (self.limit_bytes, self.peak_bytes, self.max_memory_allocated)
        cells = ["-" if it is None else f"{it / MIB:,.0f}" for it in sizes]
        cells.append(f"{1e3 * self.seconds:.1f}")
        cells += [
            "-" if it is None else f"{it:+.0%}" for it in (self.slowdown, self.predicted_slowdown)
        ]
        return "\n".join([line(self.way, cells), *self.warnings])


def line(way: str, cells: list[str]) -> str:
    return f"{way:28}" + "".join(f"{cell:>12}" for cell in cells)


def measure(job: training.Job, timed: int, row: Row) -> Row:
    device, limit = job.target.device, row.limit_bytes
    budget = None if limit is None else lowtide.Budget(extra=limit, device=device)
    machine.release(device)
    try:
        model = job.build()
        models.set_checkpointing(model, row.way == "checkpoint")
        run = training.train(job, model, training.Run(), WARM_UP + timed, budget, digests=False)
    except lowtide.BudgetError as error:
        row.error = f"out of reach: the floor is {error.floor_bytes / MIB:,.0f} MiB"
        return row
    except RuntimeError as error:
        if not evidence.is_out_of_memory(error):
            raise
        row.error = "out of memory"
        return row
    # A budget answers for its first step too.
    steps = run.steps if budget else run.steps[1:]
    row.peak_bytes = max(step.peak_bytes for step in steps)
    if device.type == "cuda":
        row.max_memory_allocated = max(step.max_memory_allocated for step in steps)
    row.seconds = statistics.median(step.seconds for step in run.steps[WARM_UP:])
    row.predicted_slowdown = run.steps[-1].predicted_slowdown
    row.warnings = [warning for step in run.steps for warning in step.warnings]
    return row


def rows(job: training.Job, timed: int) -> Iterator[Row]:
    yield (plain := measure(job, timed, Row("plain")))

    def beside_plain(way: str, limit: int | None = None) -> Row:
        row = measure(job, timed, Row(way, limit))
        if row.seconds and plain.seconds:
            row.slowdown = row.seconds / plain.seconds - 1
        return row

    yield (checkpoint := beside_plain("checkpoint"))
    for percent in (200, 80, 60, 40) if plain.peak_bytes else ():
        yield beside_plain(f"budget, {percent}% of plain", plain.peak_bytes * percent // 100)
    if checkpoint.peak_bytes:
        yield beside_plain("budget, checkpoint's + 1%", checkpoint.peak_bytes * 101 // 100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--device", help="cpu, cuda or mps; by default the best there is")
    parser.add_argument("--tiny", action="store_true", help="a small float32 model, to rehearse")
    parser.add_argument("--json", action="store_true", help="print JSON; the table goes to stderr")
    options = parser.parse_args()
    try:
        device = machine.choose_device(options.device)
    except machine.Refusal as refusal:
        parser.error(str(refusal))
    network, shape = MODELS[options.model]
    shape = dataclasses.replace(shape, batch=256, **TINY) if options.tiny else shape
    target = machine.Target(device, is_large=not options.tiny)
    job = training.Job(target, lambda: network(shape), autocast=not options.tiny)
    found = []
    with (
        contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout),
        machine.using(device),
    ):
        print(f"{options.model} on {device}: {shape}")
        print(line("", ["limit, MiB", "growth", "allocated", "ms", "slowdown", "predicted"]))
        for row in rows(job, timed=1 if options.tiny else 7):
            print(row.text(), flush=True)
            found.append(row)
    if options.json:
        document = {"versions": dict(machine.versions(device)), "shape": dataclasses.asdict(shape)}
        print(json.dumps(document | {"rows": [dataclasses.asdict(row) for row in found]}))
    budgets = [row for row in found if row.limit_bytes]
    # MPS's peaks are samples.
    passed = (
        any((row.peak_bytes or 0) > row.limit_bytes for row in budgets) and device.type != "mps"
    )
    if passed or any(row.error == "out of memory" for row in budgets):
        return 1
    return 0 if any(row.peak_bytes for row in budgets) else 2


if __name__ == "__main__":
    sys.exit(main())
