"""Makes meta tensors take the paths that CUDA tensors take above autograd.

Autocast, and the composite ops that ask for their device, are kernels under a dispatch key that no
device uses and that is on only in the estimating thread.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.utils import _pytree

from lowtide import _native
from lowtide._compat import C, interrupts

aten = torch.ops.aten
KEY = C.DispatchKey.AutocastIPU
_ALIGNMENT = 8
_RECURRENT_OPS = [f"aten::{it}.input" for it in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
_thread, _registering = threading.local(), threading.Lock()


class Kernels:
    """Each kernel returns `None` to leave a call to PyTorch."""

    def __init__(self, emulator: _native.profile.Emulator, is_involved: bool) -> None:
        self.emulator = emulator
        # A thread that the function starts may have nothing to do with the device.
        self.is_involved = is_involved
        # Autocast's cache: a weight, and its cast, by the weight's id.
        self.casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.by_name: dict[str, Callable[..., Any]] = {
            "aten::_fused_rms_norm": _fused_rms_norm,
            "aten::dropout": _dropout,
            "aten::softmax.int": functools.partial(_widening, aten._softmax),
            "aten::log_softmax.int": functools.partial(_widening, aten._log_softmax),
            "aten::scaled_dot_product_attention": self._attention,
            **dict.fromkeys(_RECURRENT_OPS, self._note_recurrence),
        }

    @interrupts.contextmanager
    def in_use(self) -> Iterator[None]:
        if current() is not None:
            raise RuntimeError(
                "estimates do not nest\nhelp: call lowtide.estimate outside the other"
            )
        with _registering:
            _register(frozenset(self.by_name))
        with C._IncludeDispatchKeyGuard(KEY), C._SetExcludeDispatchKeyGuard(KEY, False):
            _thread.kernels = self
            try:
                yield
            finally:
                del _thread.kernels

    def run(self, op: Any, rule: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_meta = keys.has(C.DispatchKey.Meta)
        if is_meta and rule and torch.is_autocast_enabled("cuda"):
            torch.set_autocast_enabled("cuda", False)
            try:
                args, kwargs = self._cast_arguments(op, rule, args, kwargs)
                return op(*args, **kwargs)
            finally:
                torch.set_autocast_enabled("cuda", True)
        kernel = self.by_name.get(op.name())
        if is_meta and kernel and (result := kernel(*args, **kwargs)) is not None:
            return result
        return op.redispatch(keys.remove(KEY), *args, **kwargs)

    def _cast_arguments(self, op: Any, rule: str, args: Any, kwargs: Any) -> Any:
        if rule == "FloatResult":
            place = [it.name for it in op._schema.arguments].index("dtype")
            if len(args) <= place and _is_castable(args[0]) and kwargs.get("dtype") is None:
                kwargs = {**kwargs, "dtype": torch.float32}
            return args, kwargs
        leaves, layout = _pytree.tree_flatten((args, kwargs))
        has_float = any(_is_castable(it) and it.dtype is torch.float32 for it in leaves)
        is_wide = rule == "Float" or (rule == "Widest" and has_float)
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype("cuda")
        # C++ evaluates the arguments from the last.
        cast = [self._cast(it, dtype) if _is_castable(it) else it for it in reversed(leaves)]
        return _pytree.tree_unflatten(cast[::-1], layout)

    def _cast(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        is_weight = x.dtype is torch.float32 and x.requires_grad and x.is_leaf and not x._is_view()
        if x.dtype is dtype or not (is_weight and torch.is_autocast_cache_enabled()):
            return x.to(dtype)
        if id(x) not in self.casts:
            with torch.set_grad_enabled(not torch.is_inference_mode_enabled()):
                self.casts[id(x)] = x, x.to(dtype)
        return self.casts[id(x)][1]

    def _note_recurrence(self, *args: Any, **kwargs: Any) -> None:
        self.emulator.doubt("cuDNN's recurrent layers are not emulated, and may need far more.")

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        inputs = (query, key, value)
        if torch.__version__ >= "2.16" and all(it.dim() == 3 for it in inputs):
            # It takes them for the heads of one sample.
            sample = self._attention(
                query[None],
                key[None],
                value[None],
                mask,
                dropout,
                is_causal,
                scale=scale,
                enable_gqa=enable_gqa,
            )
            return None if sample is None else sample.squeeze(0)
        given = inputs if mask is None else (*inputs, mask)
        needs_grad = torch.is_grad_enabled() and any(it.requires_grad for it in given)
        cuda = torch.backends.cuda
        call = {
            "shapes": tuple(it.shape for it in inputs),
            "dtype": str(query.dtype).removeprefix("torch."),
            "rows_are_dense": all(it.stride()[-1:] == (1,) for it in given),
            "has_mask": mask is not None,
            "is_causal": is_causal,
            "enable_gqa": enable_gqa,
            "has_dropout": dropout > 0,
            "needs_grad": needs_grad,
            "enabled": (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        }
        kernel = self.emulator.attention_kernel(call)
        if kernel == "Math" or len({it.dtype for it in inputs}) > 1:
            return None
        if kernel == "Flash":
            attend = aten._scaled_dot_product_flash_attention
            result = attend(*map(_padded, inputs), dropout, is_causal, scale=scale)[0]
            return result[..., : query.size(-1)] if query.size(-1) % _ALIGNMENT else result
        if mask is not None:
            if mask.dtype is torch.bool:
                mask = torch.where(mask, query.new_zeros(()), query.new_full((), -math.inf))
            if any(stride % _ALIGNMENT for stride in mask.stride()[:-1]):
                width = mask.size(-1)
                mask = functional.pad(mask, (0, _ALIGNMENT - width % _ALIGNMENT))[..., :width]
            mask = mask.expand(*query.shape[:3], key.size(2))
        attend = aten._scaled_dot_product_efficient_attention
        return attend(*inputs, mask, needs_grad, dropout, is_causal, scale=scale)[0]


def current() -> Kernels | None:
    """Those of the estimate that this thread is making."""
    kernels: Kernels | None = getattr(_thread, "kernels", None)
    # A thread may outlive it.
    return None if kernels is None or kernels.emulator.is_over else kernels


@functools.cache
def _register(own: frozenset[str]) -> tuple[torch.library.Library, ...]:
    """They are never removed, since that rewrites tables that other threads are reading."""
    cast = set(C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    others, ours = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, KEY.name)
    for name in {it for it in cast if it.startswith("aten::")} | own:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        rule = _native.profile.autocast_rule(packet) if name in cast else None
        ours.impl(op, functools.partial(_run, op, rule), KEY.name, with_keyset=True)
    return others, ours


def _run(op: Any, rule: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    # Autograd's threads inherit the key.
    if (kernels := current()) is None:
        return op.redispatch(keys.remove(KEY), *args, **kwargs)
    return kernels.run(op, rule, keys, *args, **kwargs)


def _is_castable(x: Any) -> bool:
    is_real = isinstance(x, torch.Tensor) and x.is_meta and x.is_floating_point()
    return is_real and x.dtype is not torch.float64


def _padded(x: torch.Tensor) -> torch.Tensor:
    missing = -x.size(-1) % _ALIGNMENT
    return functional.pad(x, (0, missing)) if missing else x


def _fused_rms_norm(x: torch.Tensor, shape: list[int], weight: Any, epsilon: Any) -> Any:
    """On CUDA it is one op, with the memory of a layer norm. Elsewhere it is several."""
    with C._ExcludeDispatchKeyGuard(C.DispatchKeySet(KEY)):
        return aten.native_layer_norm(x, shape, weight, None, 0.0)[::2]


def _dropout(x: torch.Tensor, share: float, train: bool) -> Any:
    """CUDA keeps a mask of bytes, where other devices keep one of floats."""
    return (
        aten.native_dropout(x, share, train)[0] if train and 0 < share < 1 and x.numel() else None
    )


def _widening(softmax: Any, x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """CUDA goes from float16 to float32 without a copy of the input."""
    return softmax(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else None
