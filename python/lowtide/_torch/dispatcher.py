"""Keeps lowtide's dispatch modes from changing the ops that they watch.

On Linux, `dispatcher.rs` in the `lowtide-hooks` crate does that for every op. Elsewhere the ops
that are known to change get kernels of their own, which run them out of the modes' sight.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lowtide import _native
from lowtide._compat import C, may_hook
from lowtide._torch import bindings, modes

# Both cures last as long as the process, so the choice between them is made once.
_MAY_HOOK = may_hook()

# These composite ops take another path when any mode is active. It gives other bits, or saves other
# tensors than the second run of `torch.utils.checkpoint` will.
_MODE_SHY_OPS = (
    "cross_entropy_loss",
    "ctc_loss.Tensor",
    "linalg_eigvals",
    "linalg_eigvalsh",
    "linalg_svdvals",
    "nanquantile",
    "nanquantile.scalar",
    "quantile",
    "quantile.scalar",
)
# Autocast reaches the matrix products inside these kernels, but not from under a mode.
_AUTOCAST_INSIDE_OPS = (
    ("_trilinear", "default"),
    ("_euclidean_dist", "default"),
    ("linalg_pinv", "atol_rtol_tensor"),
    ("linalg_polar", "default"),
)


@functools.cache
def hide(mode: type[TorchDispatchMode]) -> None:
    """Comes before a mode of this class is first entered."""
    if not (_hooks_work() and _hide(mode)):
        _register_kernels()


def bypass(mode: type[TorchDispatchMode]) -> None:
    """Lets views, and the ops of steps that are known to fit, go past the modes of this class."""
    if _hooks_work():
        keys = bindings.key_set("Python", "PythonTLSSnapshot"), bindings.key_set("AutogradCPU")
        _native.bypass_views(mode, *map(_bits, keys))


def _bits(keys: Any) -> int:
    """Without those of backends, which are never included or excluded by themselves."""
    backends = bindings.key_set("CPU").raw_repr().bit_length() - 1
    return int(keys.raw_repr() >> backends << backends)


def _hide(mode: type[TorchDispatchMode]) -> bool:
    below = C._dispatch_keyset_full_after(C.DispatchKey.Python)
    # These would hand the op to a mode, or to Python's dispatcher, a second time.
    left = bindings.key_set("Python", "PythonTLSSnapshot", "PythonDispatcher", "PreDispatch")
    restored = _bits(C._dispatch_keyset_full() - below - left)
    return _native.hide_modes(mode, bindings.key_set("PythonTLSSnapshot").raw_repr(), restored)


class _Probe(modes.Mode):
    """Notes each op, and whether autocast would reach the ops inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Any, bool] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Asking for that would import the compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen[func] = _native.as_dispatched(lambda: torch.is_autocast_enabled("cpu"))
        return func(*args, **(kwargs or {}))


def _probe() -> bool:
    x, aten = torch.ones(2, 2, 2, dtype=torch.float64), torch.ops.aten
    with torch.autocast("cpu"), _Probe() as probe:
        (x @ x[:1]).neg()
    # Autocast's kernel for the product switches it off. Under a visible mode, that is an `mm`.
    return probe.seen.get(aten.neg.default) is True and probe.seen.get(aten.bmm.default) is False


@functools.cache
def _hooks_work() -> bool:
    # A new thread has none of the caller's modes.
    with ThreadPoolExecutor(1) as pool:
        return _MAY_HOOK and _hide(_Probe) and pool.submit(_probe).result()


@functools.cache
def _register_kernels() -> torch.library.Library:
    """They are never removed: another thread may be inside one at any moment."""
    library = torch.library.Library("aten", "IMPL")
    for backend in ("CPU", "CUDA", "MPS"):
        for name in _MODE_SHY_OPS:
            library.impl(name, functools.partial(_decompose_unseen, name), f"Autograd{backend}")
    for key in ("AutocastCPU", "AutocastCUDA"):
        for op in _autocast_inside_ops(key):
            library.impl(op, functools.partial(_autocast_unseen, op, key), key, with_keyset=True)
    return library


def _autocast_inside_ops(key: str) -> list[Any]:
    packets = [(getattr(torch.ops.aten, name, None), kind) for name, kind in _AUTOCAST_INSIDE_OPS]
    ops = [getattr(packet, overload) for packet, overload in packets if packet is not None]
    return [op for op in ops if not C._dispatch_has_kernel_for_dispatch_key(op.name(), key)]


def _smooths_weighted_labels(
    x: Any, target: Any, weight: Any = None, reduction: int = 1, skip: int = 0, smoothing: float = 0
) -> bool:
    return weight is not None and smoothing > 0


def _decompose_unseen(name: str, *args: Any, **kwargs: Any) -> Any:
    is_shy = name != "cross_entropy_loss" or _smooths_weighted_labels(*args, **kwargs)
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    with modes.unseen() if is_shy else contextlib.nullcontext():
        # `decompose` would prefer a Python decomposition, which rounds differently.
        return op._op_dk(C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _autocast_unseen(op: Any, key: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    keys = keys.remove(getattr(C.DispatchKey, key))
    with modes.unseen():
        if not C._len_torch_dispatch_stack():
            keys = keys.remove(C.DispatchKey.Python)
        return op.redispatch(keys, *args, **kwargs)
