"""The attachment to PyTorch: the private names that lowtide uses, and its patches."""

import os
from typing import Any

import torch

# PyTorch's stubs leave out, or mistype, many of its private names.
C: Any = torch._C


def may_hook() -> bool:
    """Whether lowtide may reach into PyTorch's libraries, beneath Python."""
    return os.environ.get("LOWTIDE_NO_HOOK") != "1"
