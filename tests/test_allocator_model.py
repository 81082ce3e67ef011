"""Runs `mockgpu/allocator.py`, which holds the model against PyTorch's real CUDA allocator."""

import os
import subprocess
import sys

import test_mock_gpu

# The same conditions for skipping.
MARKS = test_mock_gpu.test_scenarios_on_the_mock_gpu.pytestmark
pytestmark = [mark for mark in MARKS if mark.name == "skipif"]


def test_the_model_agrees_with_the_real_allocator_under_each_setting():
    command = [test_mock_gpu.MOCK / "run", sys.executable, test_mock_gpu.MOCK / "allocator.py"]
    environment = {**os.environ, "MOCK_CUDA_BYTES": str(1 << 30)}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert "expandable_segments:True: agreed" in done.stdout
