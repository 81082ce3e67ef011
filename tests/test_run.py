"""`lowtide run` runs a script as Python would."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.cpu
STEP = """
    import torch
    net = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(16)), torch.nn.Linear(256, 1))
    def step(rows=256):
        net(torch.randn(rows, 256, requires_grad=True)).sum().backward()
"""


@pytest.fixture
def run(tmp_path):
    """Writes `train.py`, and calls Python with `words`, by default after `-m lowtide run`."""

    def run(source, *words, prefix=("-m", "lowtide", "run"), **options):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        command = [sys.executable, *prefix, *words]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, **options)

    return run


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
@pytest.mark.parametrize(
    "ending", ["", "sys.exit(7)", "1 / 0", "os.kill(os.getpid(), 15)", "os.kill(os.getpid(), 2)"]
)
def test_the_script_cannot_tell(run, target, ending):
    source = f"""
    import os, sys
    print(sys.argv, sys.path, __name__, __file__, input(), "torch" in sys.modules, flush=True)
    {ending}
    """
    words = [*target, "--budget", "-m", "--", "--help", "a b", ""]
    expected = run(source, *words, prefix=(), input="typed")
    found = run(source, "--budget", "min", *words, input="typed")
    assert (found.returncode, found.stdout) == (expected.returncode, expected.stdout)
    assert found.stderr.startswith(expected.stderr)
    assert ("did not import torch" in found.stderr) == (found.returncode != -signal.SIGTERM)


def test_interpreter_flags_and_the_users_sitecustomize_still_apply(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('theirs')")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    prefix, environment = ("-O", "-m", "lowtide", "run"), {**os.environ, "PYTHONPATH": path}
    done = run("print(__debug__)", "train.py", prefix=prefix, env=environment)
    assert done.stdout.split()[-2:] == ["theirs", "False"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "SCRIPT"),
        (["--budget", "4 gigs", "train.py"], "4 gigs"),
        (["--budget", "min", "--extra", "1GB", "train.py"], "cannot be used with"),
        (["--report", "train.py", "train.py"], "train.py exists"),
        (["--report", "nowhere/out.html", "train.py"], "does not exist"),
        (["missing.py"], "missing.py"),
    ],
)
def test_mistakes_stop_it_before_the_script_starts(run, words, message):
    done = run("print('ran')", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_report_is_written_after_running_out_of_memory(run, tmp_path):
    source = f"""{STEP}
    import os; os.chdir('..')
    logits = torch.nn.Linear(8, 2048)(torch.randn(256, 8))
    torch.nn.functional.cross_entropy(logits, torch.arange(256)).backward()
    step(2**14)"""
    done = run(source, "--extra", "4MiB", "--report", "out.html", "train.py")
    assert done.returncode == 1
    for expected in ("lowtide.BudgetError", "lowtide: 2 steps on cpu", "FAILED", "wrote "):
        assert expected in done.stderr
    assert "\n  tiled  " in done.stderr
    page = (tmp_path / "out.html").read_text()
    assert "BudgetError" in page and "budget: 2 steps" in page and "4.0 MiB, extra" in page


def test_the_summary_explains_an_optimizer_that_ran_out_of_memory(run):
    source = """if True:
    import torch
    class Greedy(torch.optim.SGD):
        def step(self):
            torch.empty(2**46)
    layer = torch.nn.Linear(4, 4)
    layer(torch.ones(4)).sum().backward()
    Greedy(layer.parameters()).step()"""
    summary = run(source, "train.py").stderr.rpartition("lowtide: 1 step on cpu")[2]
    assert "in the optimizer step (Greedy): cpu refused 256.00 TiB" in summary
    assert "train.py:5\n" in summary


def test_the_summary_explains_running_out_of_memory_in_clipping(run):
    source = """if True:
    import torch
    layer = torch.nn.Linear(4, 4)
    layer(torch.ones(4)).sum().backward()
    torch._foreach_norm = lambda *args, **kwargs: torch.empty(2**46)
    torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0, foreach=True)"""
    summary = run(source, "train.py").stderr.rpartition("lowtide: 1 step on cpu")[2]
    assert "after backward: cpu refused 256.00 TiB" in summary


def test_an_audit_names_a_wrong_formula(run):
    source = f"""{STEP}
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 3)
    net[0].forward = Double.apply
    step(8)
    """
    done = run(source, "--budget", "min", "--audit", "train.py")
    assert done.returncode == 0, done.stderr
    assert "Double" in done.stdout + done.stderr
    assert "lowtide: 1 step on cpu" in done.stderr


def test_processes_that_the_script_starts_are_covered(run):
    source = f"""
    import lowtide, multiprocessing
    lowtide.Budget{STEP}
    if __name__ == "__main__":
        for method, target in [("fork", step), ("spawn", step), ("fork", print)]:
            child = multiprocessing.get_context(method).Process(target=target)
            child.start(), child.join()
    """
    done = run(source, "--budget", "min", "train.py")
    assert done.stderr.count("lowtide: 1 step on cpu") == 2, done.stderr
    assert done.stderr.count("no training step was seen") == 1


def test_the_summary_says_that_steps_were_tiled_inexactly(run):
    source = """
    import torch
    logits = torch.nn.Linear(16, 4000)(torch.randn(512, 16))
    torch.nn.functional.cross_entropy(logits, torch.arange(512)).backward()
    """
    summary = run(source, "--extra", "min", "--inexact", "train.py").stderr
    assert "\n  tiled inexactly" in summary and "if its tiles were small" in summary
