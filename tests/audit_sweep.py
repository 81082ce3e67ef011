"""Audits PyTorch's OpInfo and ModuleInfo samples, forward and backward, and lists every finding.

A finding here is a false alarm, or a real fault in PyTorch. Run it for each new version.
"""

import argparse
import contextlib
import io
import itertools
import sys
import warnings

import lowtide
import torch
from sweep import TABLES, module_cases, op_cases, step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument("--only", default="", help="entries whose names contain this")
    parser.add_argument("--count", type=int, default=5, help="samples for each entry")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    failed = False
    for dtype, table in itertools.product(args.dtypes, args.tables):
        options = (getattr(torch, dtype), args.count, lambda name: args.only in name, args.device)
        is_op = table != "modules"
        cases = op_cases(table == "inplace", *options) if is_op else module_cases(*options)
        audit, samples = lowtide.audit(), 0
        for _, build, inputs in cases:
            # Some samples fail in a plain step too.
            with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
                step(audit, build, inputs, "grad", args.device)
                samples += 1
        print(f"{table} {dtype}: {samples} samples; {str(audit).splitlines()[0]}", flush=True)
        for finding in audit.findings:
            print(f"    {finding.op} {finding.shapes}: {finding.message}", flush=True)
        failed |= bool(audit.findings)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
