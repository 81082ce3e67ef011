"""Scripts that never mention lowtide, run plainly and under `lowtide run --budget min`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import lowtide
import pytest
import torch
from harness import Tower

pytestmark = pytest.mark.cpu
SCRIPTS = Path(__file__).parent / "stacks"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def python(*words):
    environment = {**os.environ, **LOOPBACK, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, env=environment, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def compare(folder, script, launcher=(), options=()):
    """Asserts identical weights. Returns lowtide's shares of the plain peaks, and its summary."""
    results = []
    for prefix in ([], ["-m", "lowtide", "run", "--budget", "min", *options]):
        (own := folder / str(len(results))).mkdir()
        done = python(*launcher, *prefix, SCRIPTS / script, own)
        results.append({it.name: json.loads(it.read_text()) for it in own.iterdir()})
    plain, ours = ({name: it["weights"] for name, it in side.items()} for side in results)
    assert ours == plain
    return {
        name: results[1][name]["peak"] / results[0][name]["peak"] for name in plain
    }, done.stderr


def test_trainer_peft_accelerate_and_diffusers(tmp_path):
    for name in ("peft", "diffusers"):
        pytest.importorskip(name)
    shares, summary = compare(tmp_path, "hugging_face.py")
    assert max(shares["Trainer"], shares["diffusers"]) < 0.6
    assert shares["Trainer, tiled"] < 0.4
    assert shares["Trainer, checkpointed"] <= 1.01
    assert "lowtide: 21 steps on cpu" in summary


def test_lightning_and_compiled_blocks(tmp_path):
    pytest.importorskip("lightning")
    shares, summary = compare(tmp_path, "lightning_and_compile.py")
    assert max(shares["Lightning"], shares["compiled blocks"]) < 0.6
    assert "lowtide: 8 steps on cpu" in summary


def test_ddp_and_fsdp2_with_a_report_for_each_rank(tmp_path):
    shares, summary = compare(tmp_path, "ranks.py", TORCHRUN, ["--report", tmp_path / "out.html"])
    assert len(shares) == 14
    assert max(shares.values()) < 0.6, shares
    for rank in range(2):
        assert f"lowtide, rank {rank}: 21 steps" in summary
        assert "<html" in (tmp_path / f"out.rank{rank}.html").read_text()


def test_ddp_offloads_its_weights_and_fsdp2_only_activations(tmp_path):
    python(*TORCHRUN, SCRIPTS / "offloaded_ranks.py", tmp_path)


def test_chunked_under_ddp_and_fsdp2_with_uneven_ranks():
    done = python(*TORCHRUN, SCRIPTS / "chunked_ranks.py")
    assert sorted(done.stdout.splitlines()) == ["2 chunks", "8 chunks"]


def test_batch_size_finders_recognise_the_error():
    accelerate = pytest.importorskip("accelerate")
    memory = pytest.importorskip("lightning.pytorch.utilities.memory")
    tower, errors = Tower(2), []

    @accelerate.find_executable_batch_size(starting_batch_size=1024)
    def train(rows):
        try:
            tower.train_on(torch.randn(rows, 64))
        except lowtide.BudgetError as error:
            errors.append(memory.is_oom_error(error))
            raise
        return rows

    with lowtide.Budget(extra="3MiB").attach(tower):
        assert 128 < train() < 1024
    assert errors and all(errors)


def test_an_optimizer_of_another_library_is_left_alone():
    class Tiny(torch.optim.AdamW):
        """Has Adam's options but none of its state, and writes through raw pointers."""

        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.detach().numpy()[...] -= weight.grad.numpy()

    layer = torch.nn.Linear(512, 512, bias=False)
    optimizer, before = Tiny(layer.parameters()), layer.weight.detach().clone()
    with lowtide.Budget(extra=1.5 * layer.weight.nbytes):
        layer(torch.ones(1, 512)).sum().backward()
        optimizer.step()
    assert torch.equal(layer.weight, before - 1)
