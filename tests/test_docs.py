"""The samples in the manual run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
SAMPLES = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs_and_checks_itself(name, tmp_path):
    assert "assert" in SAMPLES[name]
    if "lowtide.profile" in SAMPLES[name]:
        # A profile counts every tensor in the process, other tests' too.
        subprocess.run([sys.executable, "-c", SAMPLES[name]], check=True, cwd=tmp_path)
    else:
        exec(SAMPLES[name], {"__name__": name})
