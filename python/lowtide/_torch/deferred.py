"""Tensors that are made a tile of rows at a time, and the PyTorch calls that their tiles need.

The `tiles` module of the `lowtide-py` crate does the rest. It calls these with autograd off.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from lowtide import _native
from lowtide._compat import C, fallback, patches, table
from lowtide._torch import modes

# These reach a tensor's memory without the dispatcher, or ask for its class.
_RAW_METHODS = (
    "__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__",
    "_typed_storage", "apply_", "as_subclass", "const_data_ptr", "data_ptr", "is_shared", "map2_",
    "map_", "numpy", "share_memory_", "storage", "tolist", "untyped_storage",
)  # fmt: skip
_NO_MEMORY = (
    "lowtide makes this tensor a few rows at a time, so it has no memory to point at\n"
    "help: call tensor.data_ptr() first, which makes all of it, or put the code that makes it "
    "inside `with lowtide.keep():`"
)
# It ranks between Python's key and the backends', and PyTorch registers nothing under it.
_SPARE_KEY = "CustomRNGKeyId"
_IGNORED = -100
# A GPU's kernels read a row in vectors of up to so many bytes.
_VECTOR_BYTES = 32


class Deferred(torch.Tensor):
    """A tensor without memory. It becomes a plain `Tensor` when something needs all of it."""

    __torch_function__ = C._disabled_torch_function_impl
    __torch_dispatch__: Any = staticmethod(_native.tiles.dispatch)


def _reading_whole(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        _native.tiles.make_whole(self, f"Tensor.{name}")
        return getattr(self, name)(*args, **kwargs)

    return method


for _name in _RAW_METHODS:
    if hasattr(torch.Tensor, _name):
        setattr(Deferred, _name, _reading_whole(_name))


def _set_data(self: Deferred, data: torch.Tensor) -> None:
    _native.tiles.make_whole((self, data), "Tensor.data")
    self.data = data


setattr(Deferred, "data", property(vars(C.TensorBase)["data"].__get__, _set_data))  # noqa: B010


def last_resort() -> Any:
    """The dispatch key that gets a deferred tensor's op if the caller has switched Python's off."""
    return C.DispatchKeySet(C._dispatch_key_parse(_SPARE_KEY))


@functools.cache
def _register_last_resort() -> tuple[torch.library.Library, ...]:
    def run_whole(op: Any, *args: Any, **kwargs: Any) -> Any:
        _native.tiles.make_whole((*args, *kwargs.values()), str(op))
        with C._ExcludeDispatchKeyGuard(last_resort()):
            return op(*args, **kwargs)

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(run_whole, _SPARE_KEY)
    # A composite kernel outranks a fallback, and these reach the storage without another op.
    for name in ("_unsafe_view", "alias", "copy_", "detach"):
        op = getattr(torch.ops.aten, name).default
        aten.impl(op, functools.partial(run_whole, op), _SPARE_KEY)
    return others, aten


class _Thread(threading.local):
    guards: contextlib.ExitStack | None = None


_thread = _Thread()


def guard() -> bool:
    """Comes before a chain begins, and returns whether it may. It lasts until `unguard`."""
    if _thread.guards is None and fallback.works(table.TILING):
        _register_last_resort()
        _thread.guards = contextlib.ExitStack()
        _thread.guards.enter_context(patches.installed(table.TILING))
    return _thread.guards is not None


def unguard() -> None:
    guards, _thread.guards = _thread.guards, None
    if guards is not None:
        guards.close()


def given_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that reads its arguments' memory without the dispatcher."""
    name = getattr(function, "__qualname__", "a function")

    def call(*args: Any, **kwargs: Any) -> Any:
        _native.tiles.make_whole((*args, *kwargs.values()), name)
        return function(*args, **kwargs)

    return call


def traced_whole(wrap: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps Dynamo's look at an input. It would run a subclass's ops eagerly, to other bits."""

    @functools.wraps(wrap)
    def __call__(builder: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) is Deferred:
            _native.tiles.make_whole(value, "torch.compile", lasting=True)
        return wrap(builder, value, *args, **kwargs)

    return __call__


class _InNode(modes.Mode):
    """It is on while the autograd node of a deferred op runs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _native.tiles.dispatch_in_node(func, types, args, kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Asking for that would import the compiler.


def hollow(like: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    tensor: torch.Tensor = torch.Tensor._make_wrapper_subclass(
        Deferred, sizes, dtype=like.dtype, device=like.device
    )
    storage = C.TensorBase.untyped_storage(tensor)
    C._set_storage_data_ptr_access_error_msg(storage._cdata, _NO_MEMORY)
    return tensor


def number_rows(first: int, sizes: list[int], device: torch.device | None) -> torch.Tensor:
    count = torch.Size(sizes).numel()
    return torch.arange(first, first + count, device=device or "cpu").view(sizes)


def copy_rows(target: torch.Tensor, to: list[int], source: torch.Tensor, rows: list[int]) -> None:
    places, origins = torch.tensor([to, rows], device=target.device)
    target.index_copy_(0, places, source.index_select(0, origins))


def skew(tile: torch.Tensor, elements: int) -> torch.Tensor:
    """`tile` or a copy, contiguous and so many `elements` past an aligned address."""
    vector = _VECTOR_BYTES // tile.itemsize
    if tile.is_contiguous() and int(tile.storage_offset()) % vector == elements:
        return tile
    return tile.new_empty(elements + tile.numel())[elements:].view(tile.shape).copy_(tile)


def sum_type(like: torch.Tensor) -> torch.Tensor:
    """`like`, in the type in which such tiles are added up."""
    return like.to(torch.promote_types(like.dtype, torch.float32))


def new_total(like: torch.Tensor, sizes: list[int], is_one_row: bool) -> torch.Tensor:
    """PyTorch sums rows pairwise. Adding tiles in turn is as near only with more bits."""
    is_double = is_one_row and like.device.type != "mps"
    return sum_type(like).new_zeros(sizes, dtype=torch.float64 if is_double else None)


def add_rows(total: torch.Tensor, tile: torch.Tensor) -> None:
    total.add_(sum_type(tile).sum(0))


def add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Adds `left.T @ right` to `total`, without rounding it to the factors' type."""
    total = total.view(total.shape[-2:])
    if left.dtype != total.dtype and _widens_products(total.device):
        torch.addmm(total, left.T, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.T.to(total.dtype), right.to(total.dtype))


@functools.cache
def _widens_products(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device)[0] >= 8


def logsumexp_of_pair(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.stack([first, second]).logsumexp(0)


def nll_of_rows(
    losses: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
) -> Any:
    """What `nll_loss_forward` returns, from each row's unweighted loss.

    It is given a class for each distinct weight, so it adds the same terms in the same order.
    """
    is_ignored = target.long() == ignored
    classes = torch.zeros_like(target, dtype=torch.long)
    if weight is not None:
        weights = weight[target.long().masked_fill(is_ignored, 0)]
        weight, classes = weights.unique(return_inverse=True)
    picked = losses.neg()[:, None].expand(-1, 1 if weight is None else len(weight))
    classes = classes.masked_fill(is_ignored, _IGNORED)
    return torch.ops.aten.nll_loss_forward(picked, classes, weight, reduction, _IGNORED)


def explain(error: BaseException, why: str) -> None:
    """Adds to an allocator's refusal."""
    if isinstance(error, RuntimeError) and "memory" in str(error):
        error.args = (f"{error}\nnote: {why}",)


class Bindings:
    """Mirrored by `tiles::Bindings` in the `lowtide-py` crate."""

    def __init__(self, python_keys: Any) -> None:
        self.deferred_type, self.handler_keys = Deferred, (python_keys | last_resort()).raw_repr()
        self.mode, self.aten = _InNode(), torch.ops.aten
        self.guard, self.logsumexp_of_pair = guard, logsumexp_of_pair
        self.hollow, self.number_rows, self.copy_rows = hollow, number_rows, copy_rows
        self.skew, self.sum_type, self.new_total = skew, sum_type, new_total
        self.add_rows, self.add_product = add_rows, add_product
        self.nll_of_rows, self.explain = nll_of_rows, explain
