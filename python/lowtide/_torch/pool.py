"""A budget's dealings with its device's allocator, and the allocator's switches for audits."""

from collections.abc import Iterator

from lowtide import _native
from lowtide._compat import interrupts
from lowtide._errors import BudgetError
from lowtide._torch import devices


class PoolHandle:
    """On CPU, keeps the pool caching within a budget's limit for as long as that budget lives."""

    def __init__(self, simulate_oom: bool) -> None:
        self.simulate_oom = simulate_oom
        self._handle = _native.PoolHandle()

    def prepare(self, device: devices.Device) -> None:
        """Comes before the block's limit is worked out."""
        if self.simulate_oom and not device.has_pool():
            raise RuntimeError(
                f"simulate_oom needs lowtide's allocator hook, which {device.torch_device} does "
                "not have here\nhelp: it works on CPU under Linux, without LOWTIDE_NO_HOOK; on "
                'CUDA use torch.cuda.set_per_process_memory_fraction and Budget("auto")'
            )

    def open(self, device: devices.Device, ceiling: int | None) -> None:
        if device.has_pool():
            self._handle.open(ceiling, self.simulate_oom)
        else:
            self._handle = _native.PoolHandle()

    def cache_without_limit(self) -> None:
        """Caches from now on, up to the peak of the bytes in use."""
        cpu = devices.require("cpu")
        cpu.meter()
        self.open(cpu, None)
        self._handle.close()

    @interrupts.contextmanager
    def closing(self, error: BaseException | None) -> Iterator[bool]:
        """Lifts the limit, and tells whether `error` means that the allocator ran out of memory."""
        size = self._handle.close()
        is_simulated = size is not None and type(error) is RuntimeError
        is_real = devices.Device.is_refusal(error)
        try:
            yield is_simulated or is_real
        except BudgetError as verdict:
            # Accelerate and Lightning know an out-of-memory error by these words.
            if is_simulated:
                cause = f"DefaultCPUAllocator: can't allocate memory: {size} bytes (simulate_oom)"
                verdict.args = (f"{cause}\n{verdict}",)
            raise


def can_poison() -> bool:
    """Whether `poisoned` and `uncounted` reach the CPU allocator."""
    cpu = devices.require("cpu")
    cpu.meter()
    return cpu.counting == "exact"


@interrupts.contextmanager
def poisoned(pattern: bytes) -> Iterator[None]:
    """Fills every new CPU block, on any thread, with `pattern`: 1, 2 or 4 bytes, repeated."""
    can_poison()
    before = _native.set_poison(pattern * (4 // len(pattern)))
    try:
        yield
    finally:
        _native.set_poison(before)


@interrupts.contextmanager
def uncounted(on: bool = True) -> Iterator[None]:
    """Hides what this thread allocates, until it is freed, from budgets and profiles."""
    before = _native.set_uncounted(on)
    try:
        yield
    finally:
        _native.set_uncounted(before)
