"""The samples in the manual run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import self_checking

PAGES = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
SAMPLES = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs_and_checks_itself(name, tmp_path):
    if "lowtide.profile" in SAMPLES[name]:
        # A profile counts every tensor in the process, other tests' too.
        (path := tmp_path / "sample.py").write_text(SAMPLES[name])
        subprocess.run([sys.executable, self_checking.__file__, path], check=True, cwd=tmp_path)
    else:
        self_checking.run(SAMPLES[name], name, {"__name__": name})


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("# assert True", "asserts nothing"),
        ("assert True\nfor _ in []:\n    assert True", r"on lines \[3\]"),
        ("assert 1 > 2, 'untrue'", "untrue"),
    ],
)
def test_a_sample_that_proves_nothing_fails(source, complaint):
    with pytest.raises(AssertionError, match=complaint):
        self_checking.run(source, "sample", {})
