"""The `lowtide` command. Its grammar is in the `lowtide-py` crate."""

import importlib
import sys

from lowtide import _native


def main() -> int:
    command, options = _native.parse_command_line(sys.argv[1:])
    try:
        return int(importlib.import_module(f"lowtide._{command}").run(**options))
    except KeyboardInterrupt:
        return 130
