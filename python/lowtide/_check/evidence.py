"""What a case measures. `check/evidence.rs` in the `lowtide-text` crate explains each field."""

import contextlib
import dataclasses
import json
import textwrap
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

import lowtide

Cause = Literal["missing", "failed", "out_of_memory"]


@dataclass
class Step:
    peak_bytes: int = 0
    max_memory_allocated: int | None = None
    seconds: float = 0.0
    reported_peak_bytes: int | None = None
    recomputed_ops: int = 0
    predicted_slowdown: float | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass
class Comparison:
    plain: list[Step]
    checkpoint: list[Step]
    lowtide: list[Step]
    plain_difference: str | None
    difference: str | None
    error: str | None
    limit_bytes: int | None
    peaks_are_sampled: bool
    first_step_searches: bool
    compares_meters: bool


@dataclass
class Unconverted:
    steps: list[Step]
    gradient_error: float


@dataclass
class Trained:
    default: Comparison
    deterministic: Comparison | None = None
    obstacle: str | None = None
    bfloat16: Unconverted | None = None


@dataclass
class Skipped:
    reason: str
    cause: Cause


@dataclass
class Raised:
    error: str


@dataclass
class Claims:
    claims: list[tuple[str, bool]]


@dataclass
class Transfers:
    bytes: int
    to_host_seconds: float
    from_host_seconds: float
    compute_seconds: float | None = None
    together_seconds: float | None = None


@dataclass
class Audited:
    checked: int
    findings: list[str]
    device_error: float


Evidence = Trained | Skipped | Raised | Claims | Transfers | Audited


def to_json(evidence: Evidence) -> str:
    return json.dumps({"kind": type(evidence).__name__.lower(), **dataclasses.asdict(evidence)})


class Skip(Exception):
    """The device lacks something that the case needs."""

    def __init__(self, reason: str, cause: Cause = "missing") -> None:
        super().__init__(reason)
        self.cause: Cause = cause


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """Marks code in which lowtide has no part, so that an exception there is not its fault."""
    try:
        yield
    except Skip:
        raise
    except Exception as error:
        cause: Cause = "out_of_memory" if is_out_of_memory(error) else "failed"
        raise Skip(f"plain PyTorch fails: {in_brief(error)}", cause) from None


@contextlib.contextmanager
def catching_warnings() -> Iterator[list[str]]:
    """Collects lowtide's. PyTorch's own, such as why a kernel is not available, are dropped."""
    ours: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield ours
    ours += [text for it in caught if (text := str(it.message)).startswith("lowtide")]


def is_out_of_memory(error: Exception) -> bool:
    """Only PyTorch's CUDA allocator has a type for it. The driver, MPS and the CPU have words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED")
    is_worded = any(it in str(error) for it in words) and not isinstance(error, lowtide.BudgetError)
    return is_worded or type(error) in (torch.OutOfMemoryError, MemoryError)


def in_brief(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0].partition(". ")[0]
    return textwrap.shorten(f"{type(error).__name__}: {line}", 160, placeholder=" ...")


def describe(error: Exception) -> str:
    """The whole message. One that is not lowtide's own also says where it was raised."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, lowtide.BudgetError | lowtide.ReplayError):
        return text
    frames = traceback.extract_tb(error.__traceback__)[:-4:-1]
    return "\n".join(
        [text, *(f"at {Path(it.filename).name}:{it.lineno}, in {it.name}" for it in frames)]
    )
