"""The plumbing of `scripts/on_gpu.py`, around a stand-in wheel that does not import PyTorch."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")]
SCRIPT = Path(__file__).parents[1] / "scripts" / "on_gpu.py"
CHECK = "import json, sys; print('a row', file=sys.stderr); print(json.dumps(sys.argv[1:]))"
PYTEST = "import os; flag = os.environ['LOWTIDE_TEST_DETERMINISTIC']; print(flag); exit(int(flag))"


def add_wheel(folder, package, program, tag="py3-none-any"):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{package}-1-{tag}.whl", "w") as wheel:
        wheel.writestr(f"{package}/__init__.py", "")
        wheel.writestr(f"{package}/__main__.py", program)


def run(dist, *words):
    command = [sys.executable, SCRIPT, "--dist", dist, *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def parts_in(dist):
    return json.loads((dist / "results.json").read_text())["parts"]


def test_parts_run_from_the_wheels_and_add_to_one_file(tmp_path):
    add_wheel(tmp_path, "lowtide", CHECK)
    add_wheel(tmp_path / "dependencies", "pytest", PYTEST)
    assert run(tmp_path, "core-deterministic", "core-default").returncode == 1
    done = run(tmp_path, "check")
    assert done.returncode == 0
    assert "a row" in done.stdout and "FAILED" in done.stdout
    parts = parts_in(tmp_path)
    assert {name: (it["passed"], it["output"]) for name, it in parts.items()} == {
        "core-deterministic": (False, "1\n"),
        "core-default": (True, "0\n"),
        "check": (True, "a row\n"),
    }
    assert parts["check"]["data"] == ["check", "--json", "--device", "cuda"]


def test_a_dependency_for_another_python_is_left_out(tmp_path):
    add_wheel(tmp_path, "lowtide", "import importlib.util; exit(importlib.util.find_spec('old'))")
    add_wheel(tmp_path / "dependencies", "old", "", "cp38-cp38-linux_x86_64")
    assert run(tmp_path, "check").returncode == 0


def test_a_part_that_does_not_end_is_stopped(tmp_path):
    add_wheel(tmp_path, "lowtide", "import sys; sys.stdout.close(); __import__('signal').pause()")
    assert run(tmp_path, "check", "--seconds", "0.5").returncode == 1
    assert parts_in(tmp_path)["check"]["timed_out"]


def test_mistakes_are_refused_and_overwrite_nothing(tmp_path):
    def refusal(*words):
        done = run(tmp_path, *words)
        assert done.returncode == 2 and "\nhelp: " in done.stderr
        return done.stderr

    assert "has 0 wheels" in refusal("check")
    add_wheel(tmp_path, "lowtide", CHECK)
    assert "no part called 'chek'" in refusal("chek")
    assert "cannot write" in refusal("check", "--results", tmp_path / "absent" / "results.json")
    (tmp_path / "results.json").write_text("[]")
    assert "is not a results file" in refusal("check")
    assert (tmp_path / "results.json").read_text() == "[]"
