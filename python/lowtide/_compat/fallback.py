"""What a feature does when a private PyTorch name that it needs is missing or has changed."""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

from lowtide._compat.table import Feature

_ADVICE = "PyTorch 2.11 to 2.16, or a newer lowtide"
_warned: set[Feature] = set()


def give_up(feature: Feature, cause: object) -> None:
    """Warns, once for each feature."""
    if feature not in _warned:
        _warned.add(feature)
        warnings.warn(
            f"lowtide does not work with PyTorch {torch.__version__} for {feature.title} "
            f"({cause}), so it keeps the tensors concerned. Install {_ADVICE}.",
            RuntimeWarning,
            stacklevel=4,
        )


@contextlib.contextmanager
def optional(feature: Feature) -> Iterator[None]:
    """Ends the `with` block early at a missing name."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        give_up(feature, error)


@functools.cache
def works(feature: Feature) -> bool:
    """For a feature without which a step is only larger."""
    if missing := feature.first_missing():
        give_up(feature, f"it has no {missing}")
    return not missing


def require(feature: Feature, engine_works: bool = True) -> None:
    """For a tool, which has no answer to give without its feature."""
    missing = feature.first_missing()
    if missing or not engine_works:
        cause = f"it has no {missing}" if missing else "it fails the self-test"
        raise RuntimeError(
            f"{feature.title} does not work with PyTorch {torch.__version__}: {cause}\n"
            f"help: install {_ADVICE}"
        )
