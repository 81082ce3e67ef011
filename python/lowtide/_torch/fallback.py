"""What a feature does when a private PyTorch name that it needs is missing or has changed."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def optional(feature: str) -> Iterator[None]:
    """Ends the `with` block early at a missing name, and warns once for each feature."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if not _warned(feature):
            _warned(feature).append(True)
            warnings.warn(
                f"lowtide does not work with {feature} in PyTorch {torch.__version__} ({error}), "
                "so it keeps the tensors concerned. Install PyTorch 2.11 to 2.16, or a newer "
                "lowtide.",
                RuntimeWarning,
                stacklevel=3,
            )


@functools.cache
def _warned(feature: str) -> list[bool]:
    return []
