"""`lowtide check`: tries lowtide's promises on this machine, with small built-in models.

This package builds and runs the models. The `lowtide-text` crate judges what it measures.
"""

import contextlib
import sys

import torch

from lowtide import _native
from lowtide._check import cases, evidence, machine
from lowtide._engine import session


def run(device: str | None, as_json: bool, only: list[str]) -> int:
    document = sys.stdout
    with machine.scratch_folder(), contextlib.redirect_stdout(sys.stderr if as_json else document):
        try:
            chosen = cases.choose(only)
            _require_lowtide()
            target = machine.survey(machine.choose_device(device))
        except machine.Refusal as refusal:
            print(f"lowtide check: {refusal}", file=sys.stderr)
            return 2
        size = "large" if target.is_large else "small"
        check = _native.check.Check(str(target.device), size, machine.versions(target.device))
        print(check.opening(), flush=True)
        for name, case in chosen.items():
            print(check.add(name, evidence.to_json(_gather(case, target))), flush=True)
        print(f"\n{check.closing()}")
    if as_json:
        print(check.to_json())
    return check.status()


def _require_lowtide() -> None:
    """With lowtide off, every run would equal the plain one and prove nothing."""
    if session.is_disabled():
        raise machine.Refusal(
            "LOWTIDE_DISABLE is set, so there is nothing to check\nhelp: unset LOWTIDE_DISABLE"
        )
    if session.recorder() is None:
        raise machine.Refusal(
            f"lowtide does not work with PyTorch {torch.__version__}, so there is nothing to check"
            "\nhelp: install PyTorch 2.11 to 2.16, or a newer lowtide"
        )


def _gather(case: cases.Case, target: machine.Target) -> evidence.Evidence:
    try:
        with evidence.catching_warnings() as warned, machine.using(target.device):
            found = case(target)
    except evidence.Skip as skip:
        return evidence.Skipped(str(skip), skip.cause)
    except Exception as error:
        if evidence.is_out_of_memory(error):
            return evidence.Skipped(evidence.in_brief(error), "out_of_memory")
        return evidence.Raised(evidence.describe(error))
    return evidence.Raised(f"it warned: {warned[0]}") if warned else found
