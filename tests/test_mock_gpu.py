"""Runs `mockgpu/scenarios.py` under PyTorch's real CUDA allocator, with no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

MOCK = Path(__file__).parent / "mockgpu"


@pytest.mark.skipif(
    sys.platform != "linux"
    or not (torch.version.cuda or "").startswith("13")
    or not shutil.which("cc"),
    reason="the mock GPU needs Linux, a C compiler and a CUDA 13 build of PyTorch",
)
@pytest.mark.skipif(torch.__version__ < "2.16", reason="the mock GPU imitates what 2.16 calls")
@pytest.mark.parametrize(
    ("scenarios", "capability"),
    [
        ("scenarios", "80"),
        ("fitting", "80"),
        ("oversize", "80"),
        ("profiles", "80"),
        ("shortages", "80"),
        ("fp8_scenarios", "80"),
        ("fp8_scenarios", "90"),
        pytest.param("fp8_inductor", "80", marks=pytest.mark.slow),
        pytest.param("fp8_inductor", "90", marks=pytest.mark.slow),
    ],
)
def test_scenarios_on_the_mock_gpu(scenarios, capability):
    env = os.environ | {"MOCK_CUDA_CC": capability}
    command = [MOCK / "run", sys.executable, "-m", "pytest", "-q", "--noconftest", "--tb=short"]
    done = subprocess.run(
        [*command, MOCK / f"{scenarios}.py"], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
