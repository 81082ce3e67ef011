"""The `.pyi` files describe the native module as it is."""

import os
import subprocess
import sys
from pathlib import Path

import lowtide
import pytest

# The submodules are attributes of one extension, where `import` cannot find them.
STUBTEST = """
import inspect, sys
from lowtide import _native
from mypy import stubtest

for name, module in inspect.getmembers(_native, inspect.ismodule):
    sys.modules[f"{_native.__name__}.{name}"] = module
sys.exit(stubtest.main())
"""
# Reading PyTorch's types would take half a minute.
CONFIG = "[mypy]\nfollow_imports = skip\n"
# PyO3 gives each module an `__all__`, and CPython shows any native `__call__` as taking anything.
ALLOWED = [r"lowtide\._native(\.\w+)?\.__all__", r"lowtide\._native\.(Sampler|Watch)\.__call__"]


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mypy.ini").write_text(CONFIG)
    (tmp_path / "allowed").write_text("\n".join(ALLOWED))
    options = ["--concise", "--mypy-config-file", "mypy.ini", "--allowlist", "allowed"]
    done = subprocess.run(
        [sys.executable, "-c", STUBTEST, "lowtide._native", *options],
        env={**os.environ, "MYPYPATH": str(Path(lowtide.__file__).parents[1])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
