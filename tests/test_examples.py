"""Runs each program in `examples/`. They assert their own claims."""

import subprocess
import sys
from pathlib import Path

import pytest
import self_checking

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
SLOW = ("all_together", "contrastive")


@pytest.mark.cpu
@pytest.mark.parametrize(
    "example",
    [pytest.param(it, marks=[pytest.mark.slow] * (it.stem in SLOW)) for it in EXAMPLES],
    ids=lambda path: path.stem,
)
def test_example(example, tmp_path):
    command = [sys.executable, self_checking.__file__, example]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    if done.returncode and "couldn't connect to 'https://huggingface.co'" in done.stderr:
        pytest.skip("it needs a pretrained model, and the hub cannot be reached")
    assert done.returncode == 0, done.stdout + done.stderr
