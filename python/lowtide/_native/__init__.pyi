from collections.abc import Callable
from typing import Any

from . import audit as audit
from . import files as files
from . import fp8 as fp8
from . import profile as profile

VERSION: str

class Choice:
    """One point of `Budget.tradeoff()`."""

    @property
    def limit_bytes(self) -> int:
        """The limit to ask for, total or extra as the budget's is."""
    @property
    def peak_bytes(self) -> int:
        """The peak that it should give."""
    @property
    def slowdown(self) -> float:
        """The extra time, as a share of the plain step's: 0.1 is 10% slower."""

class StepReport:
    """What happened in one `with budget:` block. Sizes are total or extra, as the limit is."""

    @property
    def peak_bytes(self) -> int:
        """The most in use at once, kernel scratch included."""
    @property
    def limit_bytes(self) -> int:
        """The limit; for `"min"`, the peak that was reached."""
    @property
    def plain_peak_bytes(self) -> int:
        """The peak that the step would have had without lowtide."""
    @property
    def recomputed_ops(self) -> int:
        """How many ops ran again."""
    @property
    def floor_bytes(self) -> int:
        """The least limit that could work. The first use takes a search."""
    def _tradeoff(self) -> tuple[list[Choice], str]: ...

class BudgetState:
    last: StepReport | None
    is_auto: bool
    is_total: bool
    def __init__(self, text: str, is_extra: bool) -> None: ...
    def recover(self) -> None: ...

class Recorder:
    is_broken: bool
    def pack(self, tensor: Any) -> object: ...
    def unpack(self, handle: Any) -> Any: ...
    def record_count(self) -> int: ...
    def set_force_replay(self, force: bool) -> None: ...
    def enter(
        self,
        state: BudgetState,
        device: object,
        meter: Callable[[], tuple[int, int]],
        free: int,
        relocate: Callable[[Any], None] | None = None,
    ) -> None: ...
    def exit(self, state: BudgetState, raised: bool, refused: bool) -> str | None: ...
    def run_backward(
        self,
        engine: Callable[[], Any],
        roots: list[Any],
        options: tuple[bool, bool, int, bool],
    ) -> Any: ...
    def before_update(self, bytes: int) -> None: ...
    def expose(self, storage: object) -> None: ...
    def begin_region(self) -> None: ...
    def end_region(self) -> None: ...
    def set_keeping(self, begins: bool) -> None: ...

class Watch:
    def __init__(self, cuda_index: int | None = None) -> None: ...
    def __call__(self) -> tuple[int, int]: ...

class Progress:
    def __init__(self, title: str, steps: int) -> None: ...
    def advance(self, message: str) -> None: ...

def bind(bindings: object) -> None: ...
def hook_cpu() -> None: ...
def hook_cuda(index: int, in_use: int) -> None: ...
def adopt(address: int, bytes: int) -> bool: ...
def disown(address: int) -> None: ...
def available_memory() -> int: ...
def parse_command_line(arguments: list[str]) -> tuple[str, dict[str, Any]]: ...
def demo_table(runs: list[tuple[str, int, list[float], float, bool]]) -> str: ...
