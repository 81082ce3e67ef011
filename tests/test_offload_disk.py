"""The disk as the CPU's tier: what the process holds, and what is left behind."""

import os
import subprocess
import sys

import lowtide
import numpy as np
import pytest
import torch
from offloading import Net, is_offloaded

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

SCRIPT = """
import hashlib, os, resource, signal, sys, torch, lowtide
from torch import nn

def resident():
    lines = dict(it.split(":") for it in open("/proc/self/status"))
    return [int(lines[it].split()[0]) * 1024 for it in ("VmRSS", "VmHWM")]

def train(budget):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    attachment = budget and budget.attach(model)
    open("/proc/self/clear_refs", "w").write("5")
    before = resident()[0]
    for _ in range(2):
        model(torch.randn(8, 1024)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    growth = resident()[1] - before
    attachment and attachment.remove()
    digest = hashlib.sha256(b"".join(it.detach().numpy().tobytes() for it in model.parameters()))
    return growth, digest.hexdigest(), model

with lowtide.Budget("min"):
    nn.Linear(2, 2)(torch.ones(2)).sum().backward()
plain, expected = train(None)[:2]
ours, found, model = train(lowtide.Budget("48MiB", disk=sys.argv[1]))
assert found == expected
assert ours < plain / 2, (ours, plain)
files = [it for it in open("/proc/self/maps") if sys.argv[1] in it]
assert files and all(it.endswith("(deleted)\\n") for it in files)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_resident_memory_stays_low_and_a_kill_leaves_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr, os.listdir(tmp_path)) == (-9, "", [])


@pytest.mark.parametrize("source", ["file", "mapped file", "array", "mapped array"])
def test_loaded_weights_move_unless_numpy_shares_them(source, tmp_path):
    model = Net(is_tied=False)
    expected = {name: it.clone() for name, it in model.state_dict().items()}
    torch.save(expected, tmp_path / "weights")
    loaded = torch.load(tmp_path / "weights", mmap=source == "mapped file")
    if source == "array":
        loaded = {name: torch.from_numpy(it.numpy().copy()) for name, it in loaded.items()}
    if source == "mapped array":
        np.save(tmp_path / "head.npy", expected["head.weight"])
        loaded["head.weight"] = torch.from_numpy(np.load(tmp_path / "head.npy", mmap_mode="c"))
    model.load_state_dict(loaded, assign=True)
    del loaded
    with lowtide.Budget("min", disk=tmp_path):
        model().backward()
    assert is_offloaded(model.head.weight) == ("array" not in source)
    assert all(torch.equal(it, expected[name]) for name, it in model.state_dict().items())


def test_a_disk_that_refuses_is_an_error_with_the_weights_intact(tmp_path):
    import resource

    model, budget = Net(), lowtide.Budget("2MiB", disk=tmp_path)
    before = [it.detach().clone() for it in model.parameters()]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        with (
            pytest.raises(lowtide.BudgetError, match=r"cannot keep tensors .*too large"),
            budget,
        ):
            model().backward()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_that_reads_a_weight_ends_with_the_reason(tmp_path, capfd):
    model = Net()
    with lowtide.Budget("min", disk=tmp_path):
        model().backward()
    if (child := os.fork()) == 0:
        model.head.weight[0, 0].item()
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert "a forked process has touched" in capfd.readouterr().err
    assert model.head.weight.isfinite().all()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_a_folder_in_memory_is_refused():
    with pytest.raises(ValueError, match="itself in memory"):
        lowtide.Budget(disk="/dev/shm")
