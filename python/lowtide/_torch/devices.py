"""CPU, CUDA and MPS behind one interface: memory, generator, stream and how ops are costed."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch

from lowtide import _native
from lowtide._torch import C, census

KIB, MIB = 2**10, 2**20
# Returns the bytes in use now, and the most since the last call.
Meter = Callable[[], tuple[int, int]]


class Device:
    """The fields are those of `DeviceProfile` in the `lowtide-tape` crate, which explains them."""

    counting: Literal["exact", "sampled", "outputs"] = "sampled"
    # Ops are timed where this is true, and costed by a roofline model elsewhere.
    synchronous = False
    jitter = 4 * MIB
    workspace = 0
    smallest_drop = 16 * KIB
    margin = 28
    current_stream: Callable[[], object] | None = None
    generator: torch.Generator

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        self.tag = list(_TYPES).index(torch_device.type) * 1000 + (torch_device.index or 0)

    def meter(self) -> Meter:
        """Starts measuring, and sets `counting` to say how well."""
        raise NotImplementedError

    def free_bytes(self) -> int:
        """How much more this process could allocate."""
        raise NotImplementedError

    def totals(self) -> tuple[int, int]:
        """The bytes that an accelerator's allocator has in use, and holds."""
        raise NotImplementedError

    def take_census(self) -> None:
        """Makes the meter count tensors from before it started."""

    def has_pool(self) -> bool:
        """Whether lowtide's pool serves this device's allocator. Ask after `meter`."""
        return False


def _sampling(read: Callable[[], int]) -> Meter:
    return lambda: (now := read(), now)


def may_hook() -> bool:
    return os.environ.get("LOWTIDE_NO_HOOK") != "1"


def _sees_allocations(watch: Meter, device: torch.device) -> bool:
    before, _ = watch()
    probe = torch.empty(KIB, dtype=torch.uint8, device=device)
    return watch()[1] >= before + len(probe)


class Cpu(Device):
    synchronous = True
    # Replaying a random op holds a generator state of 5 KiB for a moment.
    jitter = 6 * KIB
    smallest_drop = 256
    margin = 10
    generator = torch.default_generator

    def meter(self) -> Meter:
        if self.counting != "exact":
            self.counting = "outputs"
            with contextlib.suppress(OSError):
                if may_hook():
                    _native.hook_cpu()
                    if _sees_allocations(_native.Watch(), self.torch_device):
                        self.counting = "exact"
        return _native.Watch()

    def free_bytes(self) -> int:
        return _native.available_memory()

    def take_census(self) -> None:
        census.take()

    def has_pool(self) -> bool:
        return self.counting == "exact" and _native.hook_pool()


class Cuda(Device):
    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        torch.cuda.init()
        self.index = torch_device.index
        self.generator = torch.cuda.default_generators[self.index]
        self.current_stream = functools.partial(C._cuda_getCurrentStream, self.index)
        # cuBLAS takes this much for each matrix product, and cuBLASLt a further MiB.
        is_hopper = torch.cuda.get_device_capability(self.index)[0] >= 9
        self.workspace = (34 if is_hopper else 10) * MIB

    def meter(self) -> Meter:
        allocated = functools.partial(torch.cuda.memory_allocated, self.index)
        if self.counting != "exact" and may_hook():
            with contextlib.suppress(OSError):
                _native.hook_cuda(self.index, allocated())
                watch = _native.Watch(self.index)
                if _sees_allocations(watch, self.torch_device) and watch()[0] == allocated():
                    self.counting = "exact"
        return _native.Watch(self.index) if self.counting == "exact" else _sampling(allocated)

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.index))
        reserved = torch.cuda.memory_reserved(self.index)
        return max(min(free + reserved, allowed) - torch.cuda.memory_allocated(self.index), 0)

    def totals(self) -> tuple[int, int]:
        statistics = torch.cuda.memory_stats_as_nested_dict(self.index)
        active, reserved = (statistics[f"{it}_bytes"]["all"] for it in ("allocated", "reserved"))
        return active["current"], reserved["current"]

    @contextlib.contextmanager
    def on_stream(self, ids: Any) -> Iterator[None]:
        """Runs on the stream where an op first ran, in order with the current one."""
        current = torch.cuda.current_stream(self.index)
        stream = torch.cuda.Stream(stream_id=ids[0], device_index=ids[1], device_type=ids[2])
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            yield
        current.wait_stream(stream)


class Mps(Device):
    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self.generator = C._mps_get_default_generator()

    def meter(self) -> Meter:
        return _sampling(torch.mps.current_allocated_memory)

    def free_bytes(self) -> int:
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)

    def totals(self) -> tuple[int, int]:
        return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()


_TYPES: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "mps": Mps}


@functools.cache
def _get(kind: str, index: int | None) -> Device:
    return _TYPES[kind](torch.device(kind) if index is None else torch.device(kind, index))


def find(device: torch.device | None) -> Device | None:
    """The device that an op's `device=` argument means, unless lowtide does not know its type."""
    if device is None or device.type == "cpu":
        return _get("cpu", None)
    if device.type == "cuda" and device.index is None:
        return _get("cuda", torch.cuda.current_device())
    return _get(device.type, device.index or 0) if device.type in _TYPES else None


def require(name: torch.device | str | int) -> Device:
    """The device that a user asked for."""
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    with contextlib.suppress(RuntimeError):
        asked = torch.device(name)
        if (asked.index or 0) < counts.get(asked.type, 0) and (device := find(asked)):
            return device
    present = ", ".join(repr(kind) for kind, count in counts.items() if count)
    raise ValueError(
        f"device: {name!r} is not a CPU, CUDA or MPS device on this machine\n"
        f"help: it has {present}; leave device out to use the one on which the step runs"
    )


def accelerators_in_use() -> list[Device]:
    """The current CUDA device and the MPS device, if they hold tensors."""
    found = []
    if torch.cuda.is_initialized() and torch.cuda.memory_allocated():
        found.append(_get("cuda", torch.cuda.current_device()))
    if torch.mps.is_available() and torch.mps.current_allocated_memory():
        found.append(_get("mps", 0))
    return found


def likely() -> Device:
    """Where the next step will probably run. Its first op has the last word."""
    return next(iter(accelerators_in_use()), _get("cpu", None))
