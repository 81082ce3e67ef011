"""A budget's dealings with its device's allocator, and the allocator's switches for audits."""

from collections.abc import Iterator

from lowtide import _native
from lowtide._compat import interrupts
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

    def close(self) -> None:
        """Lifts the limit."""
        self._handle.close()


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
