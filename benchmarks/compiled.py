"""`torch.compile` with `activation_memory_budget` as a peer, on the Llama workload.

usage: python compiled.py

Each side is measured against its own plain step: the compiler against the compiled one, lowtide
against the eager one. lowtide's limit is the share of its plain peak that the compiler reached.
"""

import torch
import torch._functorch.config
from frontier import Step, budgeted, step_seconds
from limits import warm_peak
from meter import MIB
from workloads import WORKLOADS, Workload

ROUNDS = 5


def compiled(work: Workload, share: float) -> tuple[Step, int]:
    # Dynamo keeps its results on the code object, so each setting needs code of its own.
    loss = torch.compile(eval("lambda: loss()", {"loss": work.loss}))

    def step() -> None:
        with torch._functorch.config.patch(activation_memory_budget=share):
            loss().backward()

    return step, warm_peak(work, step)


def main() -> None:
    torch.set_num_threads(1)
    work = WORKLOADS["llama"]()

    def eager() -> None:
        work.loss().backward()

    theirs = {f"compiled, budget {share}": compiled(work, share) for share in (1.0, 0.5, 0.2)}
    ours = {"eager": (eager, warm_peak(work, eager))}
    (_, compiled_peak), *budgets = theirs.values()
    for _, peak in budgets:
        step = budgeted(work, ours["eager"][1] * peak // compiled_peak)
        ours[f"lowtide at {peak / compiled_peak:.2f}"] = (step, warm_peak(work, step))
    rows = theirs | ours
    times = dict(
        zip(rows, step_seconds(work, [step for step, _ in rows.values()], ROUNDS), strict=True)
    )
    for side in (theirs, ours):
        plain = next(iter(side))
        for name, (_, peak) in side.items():
            print(
                f"{name:22} {peak / MIB:4.0f} MiB {peak / side[plain][1]:.2f}"
                f" {times[name]:.2f} s {times[name] / times[plain] - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
