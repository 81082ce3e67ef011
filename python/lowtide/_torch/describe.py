"""Answers the Rust side's questions about ops, tensors and frames. It caches the answers."""

import functools
import os
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.utils import _pytree

from lowtide._compat import C
from lowtide._torch import devices

# Our own ops, which are replayed with no proof, as "namespace::name".
TRUSTED_OPS: set[str] = set()

_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)
_NOT_ORDINARY = ("Python", "FuncTorchBatched", "FuncTorchGradWrapper", "Functionalize")
_ABOVE_MODES = (
    *(f"Autograd{it}" for it in ("", "CPU", "CUDA", "MPS")),
    *(f"Autocast{it}" for it in ("CPU", "CUDA", "MPS")),
    "ADInplaceOrView",
)

# The commonest ops, as methods and functions. These reach the same op as `torch.ops` does, through
# code that the caller has just brought into the processor's cache.
_VIEWS = (
    "detach.default",
    "expand.default",
    "permute.default",
    "select.int",
    "squeeze.dim",
    "t.default",
    "transpose.int",
    "unsqueeze.default",
    "view.default",
)
_ARITHMETIC = ("add.Tensor", "addmm.default", "bmm.default", "mm.default", "mul.Tensor")
_LAYERS = (
    *("_log_softmax", "_softmax", "cat", "clone", "convolution", "native_batch_norm"),
    *("native_dropout", "native_layer_norm", "neg", "relu", "rsqrt", "sigmoid", "tanh"),
)
_SHORTCUTS = {
    f"aten.{name}": getattr(owner, name.split(".")[0])
    for owner, names in (
        (C.TensorBase, _VIEWS),
        (C._VariableFunctions, (*_ARITHMETIC, *(f"{it}.default" for it in _LAYERS))),
        (C._nn, ("gelu.default", "silu.default")),
    )
    for name in names
}


@dataclass
class OpDescription:
    full_name: str
    run: Any
    namespace: str = "higher_order"
    name: str = ""
    arguments: list[tuple[str, bool, bool]] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)
    always_view: bool = False
    returns_fresh: bool = True
    trusted: bool = False
    # It comes to a mode through the dispatcher.
    is_dispatched: bool = False


def describe_op(op: Any) -> OpDescription:
    if isinstance(own := getattr(op, "description", None), OpDescription):
        return own
    if not isinstance(op, torch._ops.OpOverload):
        return OpDescription(str(op), op)
    schema = op._schema
    info = C._SchemaInfo(schema)
    arguments = [(it.name, info.is_mutable(it.name), it.is_out) for it in schema.arguments]
    is_composite = C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(
        C.DispatchKey.CompositeImplicitAutograd
    )
    return OpDescription(
        full_name=str(op),
        run=runner(op),
        namespace=op.namespace,
        name=schema.name.split("::")[1],
        arguments=arguments,
        tags=[tag.name for tag in op.tags],
        always_view=op.is_view and not is_composite,
        returns_fresh=any(
            "Tensor" in str(it.type) and not (it.alias_info and it.alias_info.is_write)
            for it in schema.returns
        ),
        trusted=schema.name in TRUSTED_OPS,
        is_dispatched=True,
    )


def runner(op: Any) -> Any:
    """What a handler calls to carry on with an op."""
    if op.namespace != "aten" and C._dispatch_has_kernel(op.name()):
        has_kernel = functools.partial(C._dispatch_has_kernel_for_dispatch_key, op.name())
        if any(map(has_kernel, _ABOVE_MODES)):
            return functools.partial(_run_below_modes, op, _keys_below_modes(op))
    return _SHORTCUTS.get(str(op), op._op) if type(op) is torch._ops.OpOverload else op


def run_kernel(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Goes past the modes that are on, which then see the ops inside this one."""
    return op.redispatch(_keys_of_call(args, kwargs) & _keys_below_modes(op), *args, **kwargs)


def _keys_below_modes(op: Any) -> Any:
    below = C._dispatch_keyset_full_after(C.DispatchKey.Python)
    if C._dispatch_has_kernel_for_dispatch_key(op.name(), "BackendSelect"):
        return below
    # A redispatch does not skip fallthroughs.
    return below.remove(C.DispatchKey.BackendSelect)


def _keys_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    keys = C._dispatch_tls_local_include_set()
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, torch.Tensor):
                keys |= C._dispatch_keys(item)
    return keys - C._dispatch_tls_local_exclude_set()


def _run_below_modes(op: Any, below: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its kernels above the modes have run. ATen's exclude their keys, but these may only have
    redispatched past them, and the ops inside this one still need those keys."""
    keys = _keys_of_call(args, kwargs)
    if keys.has(C.DispatchKey.Python):
        return op(*args, **kwargs)
    return op.redispatch(keys & below, *args, **kwargs)


def describe_tensor(tensor: torch.Tensor) -> tuple[devices.Device, torch.Tensor, bool, bool] | None:
    """Its device, an empty tensor like it and its lazy bits, if it has an ordinary storage."""
    keys = C._dispatch_keys(tensor)
    if (
        any(keys.has(getattr(C.DispatchKey, name)) for name in _NOT_ORDINARY)
        or tensor.layout is not torch.strided
        or not C._has_storage(tensor)
        or tensor.is_nested
        or tensor.is_quantized
        or tensor._is_zerotensor()
        or (device := devices.find(tensor.device)) is None
    ):
        return None
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return device, empty, tensor.is_conj(), tensor.is_neg()


def describe_code(frame: FrameType) -> str:
    """Whose code a frame runs: "module", "compiled", "library" or "user"."""
    # Reading a frame's `self` copies all its locals, and this one has the fewest.
    if frame.f_code is torch.nn.Module._wrapped_call_impl.__code__:
        return "module"
    if frame.f_globals.get("__name__", "").startswith("torch._inductor.runtime.compile_tasks"):
        return "compiled"
    return "library" if frame.f_code.co_filename.startswith(_LIBRARIES) else "user"


def name_modules(
    root: torch.nn.Module | None, module: torch.nn.Module
) -> list[tuple[torch.nn.Module, str, str]]:
    """A label and a class name for `module` and for everything in `root`; later entries win."""
    paths = [("", module), *(root.named_modules() if root is not None else ())]
    classes = [type(it).__name__ for _, it in paths]
    return [
        (it, f"{path} ({name})" if path else name, name)
        for (path, it), name in zip(paths, classes, strict=True)
    ]


def fills_its_result(args: tuple[Any, ...], offsets_index: int) -> bool:
    """Whether the groups of a grouped product on the CPU reach the end of its result."""
    (left, right), offsets = args[:2], args[offsets_index:][:1]
    if not offsets or offsets[0] is None or left.dim() == right.dim():
        return True
    size = left.size(0) if left.dim() == 2 else right.size(1)
    return bool(offsets[0][-1:].tolist() == [size])


def result_bytes(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> int | None:
    """What an op's results will take, from a run on the meta device, if it has one."""

    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        return None if isinstance(value, torch.Generator) else value

    try:
        args, kwargs = _pytree.tree_map(on_meta, (args, kwargs or {}))
        if any(it.name == "device" and it.kwarg_only for it in op._schema.arguments):
            kwargs = {**(kwargs or {}), "device": torch.device("meta"), "pin_memory": None}
        elif not any(isinstance(it, torch.Tensor) for it in _pytree.tree_leaves(args)):
            return None
        results = _pytree.tree_leaves(op(*args, **(kwargs or {})))
        return sum(it.nbytes for it in results if isinstance(it, torch.Tensor))
    except (
        Exception
    ):  # Data-dependent sizes, no meta kernel, or an error that the real op will raise.
        return None
