"""Audits PyTorch's OpInfo and ModuleInfo samples, forward and backward, and lists every finding.

A finding here is a false alarm, unless it is one of the real faults in `REAL`. Run it for each new
version of PyTorch.
"""

import argparse
import collections
import contextlib
import io
import itertools
import random
import sys
import warnings

import lowtide
import torch
from sweep import TABLES, module_cases, op_cases, step

# By op and cause. Each shows without lowtide too.
REAL = {
    ("_ctc_loss", "wrong-derivative"): "the samples' log-probabilities are leaves",
    ("linalg_matrix_exp", "wrong-result"): "in 16 bits, the CPU's kernel returns NaNs",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument("--around", default="grad", help="as in sweep.py, such as strided")
    parser.add_argument("--only", default="", help="entries whose names contain this")
    parser.add_argument("--count", type=int, default=5, help="samples for each entry")
    parser.add_argument("--share", type=float, default=1, help="of the entries, picked by --seed")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    def is_wanted(name):
        return args.only in name and random.Random(f"{args.seed} {name}").random() < args.share

    failed = False
    for dtype, table in itertools.product(args.dtypes, args.tables):
        options = (getattr(torch, dtype), args.count, is_wanted, args.device)
        is_op = table != "modules"
        cases = op_cases(table == "inplace", *options) if is_op else module_cases(*options)
        counts = collections.Counter()
        for name, samples in itertools.groupby(cases, lambda case: case[0]):
            audit = lowtide.audit()
            for _, build, inputs in samples:
                # Some samples fail in a plain step too.
                with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
                    step(audit, build, inputs, args.around, args.device)
                    counts["samples"] += 1
            counts["ops checked"] += audit.checked
            counts["unchecked"] += sum(audit.unchecked.values())
            for it in audit.findings:
                real = REAL.get((it.op.split(".")[1], it.cause))
                counts["real faults" if real else "false alarms"] += 1
                text = f"real: {real}" if real else f"{it.shapes}: {it.message}"
                print(f"    {name}: {it.op}, {it.cause}, {text}", flush=True)
        print(f"{table} {dtype} {args.around}: {dict(counts)}", flush=True)
        failed |= counts["false alarms"] > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
