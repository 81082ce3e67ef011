"""What an audit costs on the yardstick workloads, and that it finds nothing there.

usage: python audit.py [--bf16] [--rounds N] [WORKLOAD...]

A step is forward, backward and AdamW's update. It exits with 1 on any finding, or if an audited
step takes more than 8 times the plain one.
"""

import argparse
import sys
import time

import lowtide
import torch
from workloads import WORKLOADS

TARGET = 8


def measure(name: str, bf16: bool, rounds: int) -> bool:
    torch.manual_seed(0)
    work = WORKLOADS[name]()
    optimizer = torch.optim.AdamW(work.model.parameters(), lr=1e-5)

    def step() -> float:
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = work.loss()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - started

    step()
    audit, plain, audited = lowtide.audit(), [], []
    for _ in range(rounds):
        plain.append(step())
        with audit:
            audited.append(step())
    ratio = min(audited) / min(plain)
    print(
        f"{name:9} plain {min(plain):6.2f} s  audited {min(audited):6.2f} s  {ratio:4.1f}x  "
        f"{audit.checked // rounds} ops checked, {sum(audit.unchecked.values()) // rounds} "
        f"unchecked, {len(audit.findings)} findings",
        flush=True,
    )
    return ratio <= TARGET and not audit.findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--bf16", action="store_true", help="under autocast")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    passed = [measure(name, args.bf16, args.rounds) for name in args.workloads]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
