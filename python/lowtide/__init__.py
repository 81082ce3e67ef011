"""Fit a PyTorch training step in the memory you have, with the same gradients."""

import importlib
from typing import TYPE_CHECKING

from lowtide._native import VERSION as __version__
from lowtide._native import StepReport

if TYPE_CHECKING:
    from lowtide import fp8
    from lowtide._audit import audit
    from lowtide._chunked import chunked
    from lowtide._engine.budget import Budget
    from lowtide._engine.regions import checkpoint, keep
    from lowtide._errors import BudgetError, ReplayError
    from lowtide._estimate import estimate
    from lowtide._profile import profile

__all__ = [
    "Budget",
    "BudgetError",
    "ReplayError",
    "StepReport",
    "__version__",
    "audit",
    "checkpoint",
    "chunked",
    "estimate",
    "fp8",
    "keep",
    "profile",
]

# These import PyTorch, which the command line does not always need.
_HOMES = {
    "Budget": "_engine.budget",
    "BudgetError": "_errors",
    "ReplayError": "_errors",
    "audit": "_audit",
    "checkpoint": "_engine.regions",
    "chunked": "_chunked",
    "estimate": "_estimate",
    "keep": "_engine.regions",
    "profile": "_profile",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "fp8":
            return importlib.import_module("lowtide.fp8")
        if name not in _HOMES:
            raise AttributeError(f"module 'lowtide' has no attribute {name!r}")
        # First, because `lowtide run` imports our modules as soon as this returns.
        importlib.import_module("torch")
        globals()[name] = getattr(importlib.import_module(f"lowtide.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
