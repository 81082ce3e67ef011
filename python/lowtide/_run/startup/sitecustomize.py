"""Python imports this at startup, because `lowtide run` has put its folder on `PYTHONPATH`."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    # This file hides the user's own.
    own = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", own)
        # The script may start another Python, which has no lowtide.
        if importlib.util.find_spec("lowtide"):
            importlib.import_module("lowtide._run.script").start()


_start()
