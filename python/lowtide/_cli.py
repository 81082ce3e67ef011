"""The `lowtide` command. Its grammar is in the `lowtide-py` crate."""

import importlib
import os
import sys
import warnings

from lowtide import _native


def main() -> int:
    command, options = _native.parse_command_line(sys.argv[1:])
    # PyTorch warns of this on import, and lowtide does not need it.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    try:
        return int(importlib.import_module(f"lowtide._{command}").run(**options))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As for SIGPIPE, since 1 would mean a fault. Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
