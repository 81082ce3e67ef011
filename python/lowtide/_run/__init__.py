"""`lowtide run`: becomes the script's own Python, with `script` loaded at its startup.

So arguments, exit codes, signals and tracebacks are Python's, and child processes are covered too.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from lowtide import _native
from lowtide._run.script import VARIABLE, rank_from_environment


def run(
    budget: str | None,
    extra: str | None,
    host: str | None,
    disk: Path | None,
    inexact: bool,
    audit: bool,
    report: Path | None,
    force: bool,
    target: list[str],
) -> int:
    if sys.flags.ignore_environment or sys.flags.no_site:
        return _refuse("it cannot work under python -E, -I or -S\nhelp: leave that flag out")
    if report is not None:
        # The script may change directory.
        report = report.absolute()
        own = _native.report_path(report, rank_from_environment())
        if obstacle := _native.report_obstacle(own, force):
            return _refuse(obstacle)
    disk = disk and Path(os.path.expanduser(disk))
    try:
        _native.BudgetState("auto", False, False, False, host, disk)
    except ValueError as error:
        return _refuse(f"--{error}")
    options = {"total": budget, "extra": extra, "inexact": inexact, "audit": audit, "force": force}
    paths = {"report": report and str(report), "disk": disk and str(disk.absolute())}
    os.environ[VARIABLE] = json.dumps({**options, **paths, "host": host})
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, *_interpreter_flags(), *target]
    if os.name == "posix":
        os.execv(sys.executable, command)
    # Windows has no true exec. It sends Ctrl-C to both processes.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    return subprocess.call(command)


def _interpreter_flags() -> list[str]:
    """Those in `python -u -m lowtide`, as torchrun starts it."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return words[:-2] if words[-2:] == ["-m", "lowtide"] else []


def _refuse(why: str) -> int:
    print(f"lowtide run: {why}", file=sys.stderr)
    return 2
