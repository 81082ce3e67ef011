"""`lowtide check` passes where lowtide is right, and fails where a fault is planted."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings

import lowtide
import pytest
import torch
from lowtide import _cli
from lowtide._check import cases, models
from lowtide._engine import session
from lowtide._torch import storages
from test_mock_gpu import MOCK

pytestmark = pytest.mark.cpu
COMMAND = [sys.executable, "-m", "lowtide", "check"]


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, where the planted faults are."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["lowtide", "check", "--device", *words])
        return _cli.main(), *capsys.readouterr()

    return run


@pytest.fixture
def check(command):
    """Returns the exit status and the named cases, from the JSON."""

    def run(names):
        status, out, _ = command("cpu", "--json", "--only", names)
        document = json.loads(out)
        assert (document["format"], document["status"]) == (1, status)
        return status, *document["cases"]

    return run


def is_budgeted():
    return session.recorder().in_block


def after_loss(monkeypatch, change):
    """Passes the loss of the `lstm` and `meter` cases through `change`."""
    forward = models.Regression.forward
    monkeypatch.setattr(models.Regression, "forward", lambda model: change(forward(model)))


def raising(error, when):
    def change(loss):
        if when():
            raise type(error)(*error.args)  # The one that the test holds would keep the graph.
        return loss

    return change


@pytest.mark.parametrize(
    ("names", "passed"),
    [
        (
            "meter,checksum,attention,bert,streams,lstm,triton,fp8,auto",
            "meter checksum attention-math bert lstm fp8-tensorwise fp8-rowwise",
        ),
        pytest.param(
            "llama,resnet,unet,triton,tiling,audit",
            "llama resnet-default unet tiling-gpt2 audit",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["quick", "slow"],
)
def test_the_cpu_passes_without_numpy_and_leaves_no_file(tmp_path, names, passed):
    program = "import sys; sys.modules['numpy'] = None; import lowtide.__main__"
    done = subprocess.run(
        [sys.executable, "-c", program, "check", "--device", "cpu", "--json", "--only", names],
        env=os.environ | {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    assert document["versions"]["PyTorch"] == torch.__version__
    found = document["cases"]
    assert [it["name"] for it in found if it["verdict"] == "passed"] == passed.split()
    assert {it["evidence"]["cause"] for it in found if it["verdict"] != "passed"} == {"missing"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(
    sys.platform != "linux" or torch.__version__ < "2.16" or (torch.version.cuda or "") < "13",
    reason="the mock GPU needs Linux, and PyTorch 2.16 for CUDA 13",
)
def test_the_cases_for_cuda_pass_on_the_mock_gpu():
    names = "checksum,attention-flash,streams,fp8-rowwise,auto,transfers"
    done = subprocess.run(
        [MOCK / "run", *COMMAND, "--only", names],
        env=os.environ | {"MOCK_CUDA_VALUES": "1", "MOCK_CUDA_CC": "90"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "5 passed, 1 measured." in done.stdout


def test_a_wrong_gradient_is_a_fault_and_the_next_case_runs(monkeypatch, check):
    def one_ulp_off(loss):
        if is_budgeted():
            loss.register_hook(lambda gradient: gradient * (1 + 2**-23))
        return loss

    after_loss(monkeypatch, one_ulp_off)
    status, lstm, audit = check("lstm,audit")
    assert (status, lstm["verdict"], audit["verdict"]) == (1, "fault", "passed")
    assert lstm["evidence"]["default"]["difference"].endswith(".grad at step 1")


def test_a_disturbed_generator_is_a_fault(monkeypatch, check):
    leave = lowtide.Budget.__exit__
    monkeypatch.setattr(lowtide.Budget, "__exit__", lambda *it: (leave(*it), torch.rand(1))[0])
    status, lstm = check("lstm")
    assert status == 1
    assert lstm["evidence"]["default"]["error"] == "lowtide leaves the generator in another state"


def test_a_limit_that_is_passed_in_silence_is_a_fault(monkeypatch, check):
    budget = lowtide.Budget
    monkeypatch.setattr(lowtide, "Budget", lambda extra, device: budget(extra=1.1 * extra))
    status, meter = check("meter")
    assert status == 1
    assert meter["faults"] and all("passed the limit" in it for it in meter["faults"])


def test_only_lowtides_warnings_are_faults(monkeypatch, check):
    def warn(loss):
        warnings.warn("lowtide: planted" if is_budgeted() else "PyTorch's", stacklevel=1)
        warnings.warn("PyTorch's", stacklevel=1)
        return loss

    after_loss(monkeypatch, warn)
    status, lstm = check("lstm")
    assert status == 1
    assert lstm["faults"] == [f"step {it} warned: lowtide: planted" for it in (1, 2, 3)]


@pytest.mark.parametrize(
    "error", [lowtide.ReplayError("planted"), TypeError("planted"), MemoryError("planted")]
)
def test_an_exception_under_the_budget_alone_is_a_fault(monkeypatch, check, error):
    after_loss(monkeypatch, raising(error, is_budgeted))
    status, lstm = check("lstm")
    assert status == 1
    assert lstm["faults"][0].startswith(f"{type(error).__name__}: planted")


def test_an_exception_in_the_plain_run_is_a_skip(monkeypatch, check):
    after_loss(monkeypatch, raising(NotImplementedError("no kernel"), lambda: True))
    status, math, lstm = check("attention-math,lstm")
    assert (status, math["verdict"], lstm["verdict"]) == (0, "passed", "skipped")


def test_memory_that_another_process_takes_is_no_fault_and_no_pass(monkeypatch, check):
    taken = []

    def is_taken():
        taken.append(is_budgeted())
        return any(taken)

    after_loss(monkeypatch, raising(torch.OutOfMemoryError("CUDA out of memory"), is_taken))
    status, checksum, lstm = check("checksum,lstm")
    assert (status, checksum["verdict"]) == (2, "passed")
    assert lstm["evidence"]["cause"] == "out_of_memory"


@pytest.mark.parametrize(
    ("lucky_steps", "has_deterministic_kernel", "expected"),
    [(0, True, (0, "passed")), (6, True, (0, "passed")), (0, False, (2, "unproved"))],
)
def test_plain_runs_that_differ_are_not_blamed_on_lowtide(
    monkeypatch, check, lucky_steps, has_deterministic_kernel, expected
):
    calls = []

    def racy(loss):
        calls.append(None)
        if not torch.are_deterministic_algorithms_enabled():
            return loss * max(len(calls) - lucky_steps, 1)
        if not has_deterministic_kernel:
            raise RuntimeError("no deterministic implementation")
        return loss

    after_loss(monkeypatch, racy)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    status, lstm = check("lstm")
    is_left_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(before, warn_only=before)
    assert (status, lstm["verdict"]) == expected
    assert (lstm["evidence"]["deterministic"] is not None) == has_deterministic_kernel
    assert not is_left_on


def test_a_model_that_recomputes_nothing_proves_nothing(monkeypatch, check):
    monkeypatch.setattr(models.Regression, "forward", lowtide.keep()(models.Regression.forward))
    status, lstm = check("lstm")
    assert (status, lstm["notes"]) == (2, ["nothing was recomputed"])


def test_a_blind_checksum_is_a_fault(monkeypatch, check):
    monkeypatch.setattr(storages, "checksum", lambda storage: torch.tensor(storage.nbytes()))
    status, checksum = check("checksum")
    assert status == 1
    assert all("flip" in fault for fault in checksum["faults"])


def test_the_search_of_cudnn_is_met_by_a_budget_first(monkeypatch, check):
    seen = []

    def resnet(target, more_images=0):
        return cases.Job(target, lambda: models.on_rows(2048 + more_images, 32, blocks()))

    def blocks():
        return (models.mlp(32, 128) for _ in range(8))

    def watch(loss):
        seen.append((torch.backends.cudnn.benchmark, is_budgeted()))
        return loss

    monkeypatch.setattr(cases, "_need_cudnn", lambda target: None)
    monkeypatch.setattr(cases, "_resnet", resnet)
    after_loss(monkeypatch, watch)
    status, case = check("resnet-benchmark")
    assert (status, case["verdict"]) == (0, "passed")
    assert next(in_budget for searches, in_budget in seen if searches)
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["gpu"], "'gpu' is not"), ([""], "'' is not"), (["cpu", "--only", "bret"], "'bret'")],
)
def test_a_mistake_is_refused(command, words, cause):
    status, out, err = command(*words, "--json")
    assert (status, out) == (2, "")
    assert cause in err and err.splitlines()[-1].startswith("help: ")


def test_it_does_not_pass_with_lowtide_off(monkeypatch, command):
    with monkeypatch.context() as patch:
        patch.setenv("LOWTIDE_DISABLE", "1")
        status, _, err = command("cpu")
    assert status == 2 and "help: unset LOWTIDE_DISABLE" in err
    with monkeypatch.context() as patch:
        patch.setattr(session, "_is_supported", lambda: False)
        status, _, err = command("cpu")
    assert status == 2 and "help: install PyTorch" in err


def test_an_interrupt_gives_130_and_cleans_up(monkeypatch, command, tmp_path):
    def interrupt(loss):
        if is_budgeted():
            loss.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
        return loss

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    after_loss(monkeypatch, interrupt)
    # A test process that was started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    status, out, _ = command("cpu", "--only", "checksum,lstm")
    signal.signal(signal.SIGINT, before)
    assert status == 130
    assert out.splitlines()[-1].startswith("checksum")
    assert list(tmp_path.iterdir()) == []
