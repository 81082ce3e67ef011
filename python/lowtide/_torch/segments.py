"""The CUDA allocator's expandable segments, with which freed memory can serve any size."""

import functools
import os
import re
import sys

import torch

from lowtide._compat import C

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def _settings() -> str:
    """The text that the allocator was last set up with."""
    if hasattr(C, "_accelerator_getAllocatorSettings"):
        return str(C._accelerator_getAllocatorSettings())
    return _settings_at_first()


@functools.cache
def _settings_at_first() -> str:
    """Older releases tell only in a snapshot, which takes too long to repeat at each step."""
    return str(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])


def are_expandable() -> bool:
    return re.search(r"expandable_segments\s*:\s*True", _settings()) is not None


def expand_by_default(device: torch.device) -> bool:
    """Turns them on, unless the user has set the allocator up. Returns whether it did."""
    is_supported = sys.platform == "linux" and torch.version.hip is None
    if not is_supported or torch.cuda.get_allocator_backend() != "native":
        return False
    if any(map(os.environ.get, _VARIABLES)) or _settings():
        return False
    if torch.cuda.is_current_stream_capturing():
        return False
    # A cached segment of the old kind would be used first, and could be pinned.
    torch.cuda.empty_cache()
    _set(True)
    try:
        # Some drivers, as of virtual GPUs and WSL, fail to map one. No cached block is this large.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        torch.UntypedStorage(cached + 1, device=device)
    except torch.OutOfMemoryError:
        pass
    except RuntimeError:
        _set(False)
    return are_expandable()


def _set(is_on: bool) -> None:
    C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")
    _settings_at_first.cache_clear()
