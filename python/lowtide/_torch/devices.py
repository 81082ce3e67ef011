"""CPU, CUDA and MPS behind one interface: memory, generator, stream and how ops are costed."""

import _thread
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Literal

import torch

from lowtide import _native
from lowtide._compat import C, fallback, interrupts, may_hook, table
from lowtide._errors import BudgetError
from lowtide._torch import heap_scan, segments, settings, storages

KIB, MIB = 2**10, 2**20
# Returns the bytes in use now, and the most since the last call.
Meter = Callable[[], tuple[int, int]]


class Device:
    """The fields are those of `DeviceProfile` in the `lowtide-tape` crate, which explains them."""

    counting: Literal["exact", "sampled", "outputs"] = "sampled"
    jitter = 4 * MIB
    smallest_drop = 16 * KIB
    survives_refusals = False
    # The figures of the crate's `Hardware`. Where there are none, ops are timed.
    hardware: tuple[int, ...] = ()
    # The GB/s to and from the host, where a simulation sets them. Otherwise they are measured.
    link_speed: float | None = None
    # No request above this can ever be served.
    size = 2**62
    is_rocm = False
    # Returns the current stream, or a tuple that begins with its id.
    current_stream: Callable[[], object] | None = None
    # Its index, if it is a CUDA device whose current stream may be read without Python.
    stream_index: int | None = None
    is_capturing: Callable[[], bool] | None = None
    generator: torch.Generator

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        self.tag = list(_TYPES).index(torch_device.type) * 1000 + (torch_device.index or 0)
        self.settings = self._settings()
        kind = torch_device.type
        self.has_generator_hook = (
            kind != "mps" and may_hook() and _native.hook_generator(kind == "cuda")
        )

    def _settings(self) -> list[settings.Setting]:
        return settings.of_any_device(self.torch_device.type)

    def workspace(self) -> int:
        return 0

    def margin(self) -> int:
        return 28

    @staticmethod
    def is_refusal(error: BaseException | None) -> bool:
        """Whether `error` is an allocator's own word that it has run out of memory."""
        if isinstance(error, torch.OutOfMemoryError):
            return not isinstance(error, BudgetError)
        # MPS has no type for it.
        return type(error) is RuntimeError and str(error).startswith("MPS backend out of memory")

    def meter(self) -> Meter:
        """Starts measuring, and sets `counting` to say how well."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Makes what dropping a tensor will need, once a block has opened."""

    def free_bytes(self) -> int:
        """How much more this process could allocate."""
        raise NotImplementedError

    def totals(self) -> tuple[int, int]:
        """The bytes that an accelerator's allocator has in use, and holds."""
        raise NotImplementedError

    def scan_heap(self) -> None:
        """Makes the meter count tensors from before it started."""

    def has_pool(self) -> bool:
        """Whether lowtide's pool serves this device's allocator. Ask after `meter`."""
        return False

    def may_offload(self) -> bool:
        """Whether its storages can have memory that is not its own. Ask after `meter`."""
        return False

    def fragmented_bytes(self) -> int:
        """What of `free_bytes` lies between blocks that are in use."""
        return 0

    def is_capturing_now(self) -> bool:
        return self.is_capturing is not None and self.is_capturing()


class Accelerator(Device):
    """A device that runs its work in streams."""

    def prepare(self) -> None:
        if not self.is_capturing_now():
            storages.warm_up(self.torch_device)

    def spare_room(self, size: int) -> list[torch.UntypedStorage]:
        """Small blocks and large ones come from different segments, so there is one of each."""
        return [self._allocate(it) for it in (MIB, size)]

    def _allocate(self, size: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(size, device=self.torch_device)

    def release_segments(self) -> None:
        """Empties the allocator's cache, if a small block could pin a large part of it."""

    def resume_products(self) -> None:
        """Checksums have run on another stream, in the middle of an op."""

    def stream(self, stream_id: int) -> torch.Stream:
        current = torch.accelerator.current_stream(self.torch_device)
        return torch.Stream(stream_id, current.device_index, current.device_type)

    def wait_for(self, stream_id: int) -> None:
        torch.accelerator.current_stream(self.torch_device).wait_stream(self.stream(stream_id))

    def record_stream(self, storage: torch.UntypedStorage) -> None:
        current = torch.accelerator.current_stream(self.torch_device)
        # `cudaMallocAsync` fails on memory that is not its own.
        if storage.resizable():
            storages.as_bytes(storage).record_stream(current)


def _sees_allocations(watch: Meter, device: torch.device) -> bool:
    before, _ = watch()
    probe = torch.empty(KIB, dtype=torch.uint8, device=device)
    # A model can fill the device to its last byte as it loads. The hook has then seen the refusal.
    is_spilled = _native.offload.is_offloaded(storages.address_of(probe.untyped_storage()))
    return is_spilled or watch()[1] >= before + len(probe)


class Cpu(Device):
    # Without the hook, replaying a random op holds a generator state of 5 KiB for a moment.
    jitter = 6 * KIB
    smallest_drop = 256
    generator = torch.default_generator

    def _settings(self) -> list[settings.Setting]:
        return settings.of_cpu()

    def margin(self) -> int:
        return 10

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

    def scan_heap(self) -> None:
        heap_scan.count_all()

    def has_pool(self) -> bool:
        return self.counting == "exact" and _native.hook_pool()

    def may_offload(self) -> bool:
        is_hooked = self.counting == "exact" and fallback.works(table.OFFLOAD)
        return is_hooked and _native.offload.hook_spilling(False)


class Cuda(Accelerator):
    is_rocm = torch.version.hip is not None

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        torch.cuda.init()
        self.index = torch_device.index
        self.generator = torch.cuda.default_generators[self.index]
        self.current_stream = functools.partial(C._cuda_getCurrentStream, self.index)
        self.stream_index = self.index if may_hook() else None
        self.is_capturing = C._cuda_isCurrentStreamCapturing
        gpu = torch.cuda.get_device_properties(self.index)
        self.size = gpu.total_memory
        self._capability = 10 * gpu.major + gpu.minor
        # Not every build has these.
        names = ("clock_rate", "memory_clock_rate", "memory_bus_width")
        clocks = [getattr(gpu, name, 0) for name in names]
        self.hardware = (self._capability, gpu.multi_processor_count, *clocks)

    def _settings(self) -> list[settings.Setting]:
        return settings.of_cuda()

    def margin(self) -> int:
        if not self.survives_refusals:
            return super().margin()
        return 15 if segments.are_expandable() else 20

    def may_offload(self) -> bool:
        return self.survives_refusals and fallback.works(table.OFFLOAD)

    def fragmented_bytes(self) -> int:
        return int(torch.cuda.memory_stats(self.index).get("inactive_split_bytes.all.current", 0))

    def release_segments(self) -> None:
        if not (segments.are_expandable() or self.is_capturing_now()):
            torch.cuda.empty_cache()

    def resume_products(self) -> None:
        # The op may hold the thread's cuBLAS handle, and asking for it points it at this stream.
        torch.cuda.current_blas_handle()

    def workspace(self) -> int:
        if hasattr(C, "_cuda_getCublasWorkspaceSize"):
            size = C._cuda_getCublasWorkspaceSize() + C._cuda_getCublasLtWorkspaceSize()
        else:
            size = _native.blas_workspace(self.is_rocm, self._capability)
        # The allocator does not split off a remainder of up to a MiB.
        return int(size // MIB + 1) * MIB

    def meter(self) -> Meter:
        allocated = functools.partial(torch.cuda.memory_allocated, self.index)
        if self.counting != "exact" and may_hook():
            with contextlib.suppress(OSError):
                _native.hook_cuda(self.index, allocated())
                watch = _native.Watch(self.index)
                if _sees_allocations(watch, self.torch_device) and watch()[0] == allocated():
                    self.counting = "exact"
                    self.survives_refusals = _native.hook_refusals(self._allocate)
        if self.counting == "exact":
            return _native.Watch(self.index)
        # `memory_allocated` flattens and sorts all the statistics, and takes six times as long.
        return _native.Sampler(functools.partial(C._cuda_memoryStats, self.index))

    def free_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self.index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.index))
        reserved = torch.cuda.memory_reserved(self.index)
        return max(min(free + reserved, allowed) - torch.cuda.memory_allocated(self.index), 0)

    def totals(self) -> tuple[int, int]:
        statistics = torch.cuda.memory_stats_as_nested_dict(self.index)
        active, reserved = (statistics[f"{it}_bytes"]["all"] for it in ("allocated", "reserved"))
        return active["current"], reserved["current"]


class Mps(Accelerator):
    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self.generator = C._mps_get_default_generator()
        self.hardware = (_apple_cores(),)
        if C._dispatch_has_kernel_for_dispatch_key("aten::record_stream", "MPS"):
            self.current_stream = functools.partial(C._accelerator_getStream, 0)
        self._times_asked = self._overhead = 0

    def meter(self) -> Meter:
        return lambda: (now := torch.mps.current_allocated_memory(), now)

    def free_bytes(self) -> int:
        # What Metal holds beyond tensors, such as compiled graphs, shows only with the cache empty.
        # Emptying it costs time, so that is done ever less often.
        self._times_asked += 1
        if self._times_asked.bit_count() == 1:
            torch.mps.empty_cache()
            in_use, held = self.totals()
            self._overhead = max(held - in_use, 0)
        taken = torch.mps.current_allocated_memory() + self._overhead
        return max(torch.mps.recommended_max_memory() - taken, 0)

    def totals(self) -> tuple[int, int]:
        return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()


def _apple_cores() -> int:
    try:
        return torch.backends.mps.get_core_count()
    except RuntimeError:  # A virtual machine's GPU does not tell.
        return 0


_TYPES: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "mps": Mps}
_FEATURES = {"cuda": table.CUDA, "mps": table.MPS}


_known: list[Device] = []


@functools.cache
def _get(kind: str, index: int | None) -> Device:
    device = _TYPES[kind](torch.device(kind) if index is None else torch.device(kind, index))
    _known.append(device)
    return device


def note_usual_settings() -> None:
    """A step begins. Its backward will probably find the settings as they are now."""
    has_company = _thread._count() and may_hook() and _native.hook_threads()
    _get("cpu", None)
    for setting in (it for device in _known for it in device.settings if it.is_shared):
        setting.usual[:] = [setting.get()] if has_company else []


def find(device: torch.device | None) -> Device | None:
    """The device that an op's `device=` argument means, unless lowtide does not know its type."""
    if device is None or device.type == "cpu":
        return _get("cpu", None)
    if device.type not in _FEATURES or not fallback.works(_FEATURES[device.type]):
        return None
    if device.type == "cuda" and device.index is None:
        return _get("cuda", torch.cuda.current_device())
    return _get(device.type, device.index or 0)


def _count(kind: str) -> int:
    """Counting CUDA's devices may start its driver, so it is only done when they are asked for."""
    return int(torch.get_device_module(kind).device_count()) if kind in _TYPES else 0


def require(name: torch.device | str | int) -> Device:
    """The device that a user asked for."""
    with contextlib.suppress(RuntimeError):
        asked = torch.device(name)
        if (asked.index or 0) < _count(asked.type) and (device := find(asked)):
            return device
    present = ", ".join(repr(kind) for kind in _TYPES if _count(kind))
    raise ValueError(
        f"device: {name!r} is not a CPU, CUDA or MPS device on this machine\n"
        f"help: it has {present}; leave device out to use the one on which the step runs"
    )


def accelerators_in_use() -> list[Device]:
    """The current CUDA device and the MPS device, if they hold tensors."""
    found = []
    if torch.cuda.is_initialized() and torch.cuda.memory_allocated():
        found.append(find(torch.device("cuda")))
    if torch.mps.is_available() and torch.mps.current_allocated_memory():
        found.append(find(torch.device("mps")))
    return [device for device in found if device is not None]


def likely() -> Device:
    """Where the next step will probably run. Its first op has the last word."""
    return next(iter(accelerators_in_use()), _get("cpu", None))


def have_same_state(first: torch.Generator, second: torch.Generator) -> bool:
    return torch.equal(first.get_state(), second.get_state())


@interrupts.contextmanager
def rewinding(generator: torch.Generator) -> Iterator[None]:
    """Undoes the draws that are made inside."""
    with contextlib.ExitStack() as undo:
        if generator.device.type == "cuda":
            # After `set_state`, cuDNN's RNNs would seed their dropout afresh.
            undo.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
            generator.graphsafe_set_state(generator.clone_state())
        else:
            undo.callback(generator.set_state, generator.get_state())
        yield
