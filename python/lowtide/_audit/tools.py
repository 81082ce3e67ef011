"""The PyTorch functions that the Rust side of an audit calls."""

import functools
import inspect
import random
import sys
from pathlib import Path
from typing import Any

import torch

from lowtide import _native
from lowtide._audit import derivatives
from lowtide._compat import C, patches, table

_DEVICE_TYPES = ("cuda", "mps", "xpu")
_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def active() -> Any:
    """The innermost auditor on this thread's mode stack, if there is one."""
    for index in reversed(range(C._len_torch_dispatch_stack())):
        if isinstance(mode := C._get_dispatch_stack_at(index), _native.audit.Auditor):
            return mode
    return None


def name_of(item: Any) -> str | None:
    """The name under which findings list an op or a Function."""
    item = getattr(item, "__self__", item)  # As in `MyFunction.apply`.
    if isinstance(item, _native.audit.Finding):
        return item.op
    if isinstance(item, type) and issubclass(item, torch.autograd.Function):
        return item.__name__
    return str(item) if isinstance(item, (str, *_OPS)) else None


def is_op_or_function(name: str) -> bool:
    if name == "torch.compile":
        return True
    classes = [torch.autograd.Function]
    for known in classes:
        classes.extend(known.__subclasses__())
    parts = name.removeprefix("torch.ops.").replace("::", ".").split(".")
    found: Any = torch.ops if len(parts) > 1 else torch.ops.aten
    for part in parts:
        found = getattr(found, part, None)
    return isinstance(found, _OPS) or any(known.__name__ == name for known in classes)


def has_reduced_precision(device: str, is_convolution: bool) -> bool:
    """Whether the user lets float32 products round their inputs, as TF32 does."""
    backend = {"cpu": "mkldnn", "cuda": "cuda"}.get(device.partition(":")[0])
    kind = "conv" if is_convolution else "matmul"
    return backend is not None and C._get_fp32_precision_getter(backend, kind) in ("tf32", "bf16")


def has_room_on_device() -> bool:
    """Whether an op may run a second time: under a budget, a GPU has no room for that."""
    return not patches.is_installed(table.ENGINE)


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _linear_backward(x: Any, gradient: Any, weight: Any, wanted: list[bool]) -> tuple[Any, ...]:
    rows = gradient.reshape(-1, gradient.shape[-1])
    return gradient @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)


class Tools:
    """Mirrored by `Tools` in the `lowtide-py` crate."""

    def __init__(self) -> None:
        self.dtypes = {name: it for name, it in vars(torch).items() if isinstance(it, torch.dtype)}
        self.device_type = torch.device
        self.strided = torch.strided
        self.empty_strided = torch.empty_strided
        self.host_storage = functools.partial(torch.UntypedStorage, device="cpu")
        self.active = active
        self.has_reduced_precision = has_reduced_precision
        self.has_room_on_device = has_room_on_device
        self.is_tiling = functools.partial(patches.is_installed, table.TILING)
        self.with_autograd = derivatives.Tracked
        self.version = str(torch.__version__)

    def device_name(self, tensor: torch.Tensor) -> str | None:
        """`None` if its bytes cannot be read now."""
        is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        return (
            str(tensor.device) if tensor.device.type in _DEVICE_TYPES and not is_captured else None
        )

    def download(self, storage: torch.UntypedStorage, start: int, end: int) -> Any:
        """Plain bytes, so that no strided or converting kernel of the device is trusted."""
        return _as_bytes(storage)[start:end].cpu().untyped_storage()

    def upload(self, storage: torch.UntypedStorage, start: int, source: Any) -> None:
        _as_bytes(storage)[start : start + source.nbytes()].copy_(_as_bytes(source))

    def fill(self, storage: torch.UntypedStorage, byte: int) -> None:
        _as_bytes(storage).fill_(byte)
        # Its owner may write to it from another stream, knowing nothing of this.
        self.synchronize(storage.device)

    def dirty(self, device: str, sizes: list[int]) -> None:
        """Holds blocks of these sizes, fills them with NaNs and frees them."""
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
        blocks.clear()

    def synchronize(self, device: torch.device | str) -> None:
        if (device := torch.device(device)).type != "cpu":
            torch.accelerator.synchronize(device)

    def stand_in(self, op: str) -> Any:
        """The reference for an op that has no CPU kernel."""
        return {"aten.linear_backward.default": _linear_backward}[op]

    def decomposition(self, op: Any) -> Any:
        return torch._decomp.decomposition_table[op]

    def is_updating(self) -> bool:
        """Whether an optimizer is running, and not a module that its closure called."""
        frame = inspect.currentframe()
        while frame is not None:
            code = frame.f_code
            if code is torch.nn.Module._call_impl.__code__:
                return False
            if code.co_qualname.startswith("Optimizer.profile_hook_step"):
                return True
            frame = frame.f_back
        return False

    def host_generators(self) -> int:
        """Changes whenever Python's or NumPy's global generator is drawn from."""
        numpy = sys.modules.get("numpy.random")
        state = numpy.get_state(legacy=False)["state"] if numpy else {}
        parts = (it.tobytes() if hasattr(it, "tobytes") else it for it in state.values())
        return hash((random.getstate(), *parts))

    def save(self, tensors: list[torch.Tensor], path: Path) -> None:
        torch.save(tensors, path)
