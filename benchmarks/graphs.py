"""The planner on published graphs, on a long training chain, and against an exact solver.

usage: python graphs.py [DIRECTORY]

DIRECTORY holds RL1.json to RL4.json, CM1.json and CM2.json: the graphs of the Moccasin paper, as
{"ops": [{"cost", "bytes", "inputs"}]}. They are under the GPL and are not part of this project.
"""

import functools
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
DEFAULT_GRAPHS = ROOT.parent / "shared" / "data" / "graphs"
# The best published extra cost in percent, at 90% and 80% of the plain peak (Checkmate or
# Moccasin, as quoted by Imanishi et al.).
PUBLISHED = {
    "RL1": (0.8, 2.3),
    "RL2": (0.9, 4.9),
    "RL3": (0.7, 3.4),
    "RL4": (0.7, 3.4),
    "CM1": (0.0, 0.1),
    "CM2": (0.1, 0.3),
}
Ops = list[dict[str, Any]]


@functools.cache
def solver() -> str:
    build = ["cargo", "build", "-q", "--release", "-p", "lowtide-plan", "--example", "solve"]
    output = subprocess.check_output([*build, "--message-format=json"], cwd=ROOT, text=True)
    return next(
        path for line in output.splitlines() if (path := json.loads(line).get("executable"))
    )


def peak_of(ops: Ops, schedule: list[int]) -> int:
    """A value lives from its op through the last use of that copy, both inclusive."""
    assert list(dict.fromkeys(schedule)) == list(range(len(ops))), "first runs are out of order"
    made_at, last_use = {}, list(range(len(schedule)))
    for now, index in enumerate(schedule):
        for source in ops[index]["inputs"]:
            last_use[made_at[source]] = now
        made_at[index] = now
    changes = [0] * (len(schedule) + 1)
    for now, index in enumerate(schedule):
        changes[now] += ops[index]["bytes"]
        changes[last_use[now] + 1] -= ops[index]["bytes"]
    return max(itertools.accumulate(changes))


def limit_at(ops: Ops, share: float) -> int:
    return math.ceil(share * peak_of(ops, list(range(len(ops)))))


def plan(ops: Ops, limit: int, effort: str = "thorough") -> tuple[float, float]:
    """The extra cost in percent, infinite if there is no schedule, and the seconds taken."""
    program = solver()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.json"
        path.write_text(json.dumps({"ops": ops}))
        started = time.perf_counter()
        done = subprocess.run([program, path, str(limit), effort], capture_output=True, check=False)
        seconds = time.perf_counter() - started
    if done.returncode == 1:
        return math.inf, seconds
    schedule = json.loads(done.stdout)
    assert peak_of(ops, schedule) <= limit
    total, once = sum(ops[index]["cost"] for index in schedule), sum(op["cost"] for op in ops)
    return 100 * (total / once - 1), seconds


def training_chain(count: int) -> Ops:
    """Forward ops of uneven cost and size, then a backward op of twice the cost for each."""
    draw = random.Random(0).randint
    layers = count // 2
    ops = [
        {"cost": draw(1, 100), "bytes": draw(1, 100), "inputs": [i - 1][:i]} for i in range(layers)
    ]
    for layer in reversed(range(layers)):
        inputs = sorted({len(ops) - 1, max(layer - 1, 0)})
        ops.append({"cost": 2 * ops[layer]["cost"], "bytes": ops[layer]["bytes"], "inputs": inputs})
    return ops


def random_graph(seed: int, count: int = 14) -> Ops:
    source = random.Random(seed)
    return [
        {
            "cost": source.randint(1, 20),
            "bytes": source.randint(1, 20),
            "inputs": sorted({index - 1, source.randrange(index)}) if index else [],
        }
        for index in range(count)
    ]


def optimum(ops: Ops, limit: int) -> float:
    """The least extra cost in percent, by Checkmate's integer program under OR-Tools."""
    from ortools.sat.python import cp_model

    model, count = cp_model.CpModel(), len(ops)
    cells = [(stage, op) for stage in range(count) for op in range(stage + 1)]
    runs = {cell: model.new_bool_var("") for cell in cells}
    # Whether a value is in memory while a cell's op has its turn. The last turn of a stage is a
    # first run.
    live = {(cell, value): model.new_bool_var("") for cell in cells for value in range(cell[0] + 1)}
    for before, cell in zip([None, *cells], cells, strict=False):
        stage, op = cell
        if op == stage:
            model.add(runs[cell] == 1)
        for value in [op, *ops[op]["inputs"]]:
            model.add_implication(runs[cell], live[cell, value])
        for value in range(stage + 1):
            made = runs[cell] if value == op else 0
            model.add(live[cell, value] <= live.get((before, value), 0) + made)
        model.add(
            sum(ops[value]["bytes"] * live[cell, value] for value in range(stage + 1)) <= limit
        )
    model.minimize(sum(ops[op]["cost"] * run for (_, op), run in runs.items()))
    exact = cp_model.CpSolver()
    if exact.solve(model) != cp_model.OPTIMAL:
        return math.inf
    return 100 * (exact.objective_value / sum(op["cost"] for op in ops) - 1)


def gaps_to_optimum(seeds: range, share: float = 0.8) -> list[float]:
    """In points of extra cost, for the graphs that can be made to fit."""
    problems = [(ops, limit_at(ops, share)) for ops in map(random_graph, seeds)]
    pairs = [(plan(*problem, "normal")[0], optimum(*problem)) for problem in problems]
    return [ours - best for ours, best in pairs if best < math.inf]


def published(folder: Path) -> None:
    for name, bests in PUBLISHED.items():
        ops = json.loads((folder / f"{name}.json").read_text())["ops"]
        for share, best in zip((0.9, 0.8), bests, strict=True):
            extra, seconds = plan(ops, limit_at(ops, share))
            print(
                f"{name} at {share:.0%}: {extra:5.2f}% in {seconds:.1f} s; published {best}%",
                flush=True,
            )


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_GRAPHS
    if folder.is_dir():
        published(folder)
    else:
        print(f"{folder} does not exist, so the published graphs are left out")
    chain = training_chain(20_000)
    extra, seconds = plan(chain, limit_at(chain, 0.1))
    print(f"a chain of 20,000 ops at a tenth of its peak: {extra:.1f}% in {seconds:.1f} s")
    gaps = gaps_to_optimum(range(60))
    optimal = sum(gap < 1e-9 for gap in gaps)
    print(
        f"{len(gaps)} random graphs of 14 ops: {optimal} optimal, "
        f"the worst {max(gaps):.1f} points off"
    )


if __name__ == "__main__":
    main()
