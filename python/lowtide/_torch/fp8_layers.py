"""Describes linear layers to the Rust side, and turns those that it picks into FP8 layers.

A layer only changes class, so its parameters, its hooks and all references to it stay valid.
Pickled models name this module, so it must not move.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.utils import parametrize

from lowtide._torch import fp8_kernels, fp8_ops
from lowtide._torch.fp8_stored import Codes, ReadOnlyWeight, StateEntry, refuse_write

_PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)
_STORED_NAMES = ("weight_codes", "weight_scales")


class Fp8Linear(nn.Linear):
    """A linear layer that multiplies in FP8. `lowtide.fp8.convert` makes them."""

    fp8_recipe: str
    _plain_class: type = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        weight, stored = self._operands()
        matrix = stored[0] if weight is None else weight
        if not input.is_floating_point() or input.dim() == 0 or input.shape[-1] != matrix.shape[1]:
            raise RuntimeError(
                f"this FP8 layer takes floats of shape (..., {matrix.shape[1]}), not {input.dtype} "
                f"of shape {tuple(input.shape)}\nhelp: check what the layer before it returns"
            )
        if input.device != matrix.device:
            raise RuntimeError(
                f"this FP8 layer is on {matrix.device}, but its input is on {input.device}\n"
                "help: move both to one device"
            )
        return fp8_ops.linear(input, weight, stored, self.bias, self.fp8_recipe)

    def _operands(self) -> tuple[Tensor | None, Any]:
        return self.weight, None

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.fp8_recipe}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class may have been made at run time, where pickle cannot find it by name.
        kind = StoredFp8Linear if isinstance(self, StoredFp8Linear) else Fp8Linear
        return _blank_layer, (kind, self._plain_class), self.__getstate__()  # type: ignore[no-untyped-call]


class StoredFp8Linear(Fp8Linear):
    """One whose frozen weight is kept only as FP8. Its state dict has the decoded `weight`.

    Codes and scales are integers, which a change of the model's dtype leaves alone. They are
    parameters because DDP sends buffers again at every step.
    """

    weight_codes: Tensor
    weight_scales: Tensor
    # Empty. It follows changes of dtype, and so says what the weight would be.
    weight_like: Tensor

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._decoded() if torch.compiler.is_compiling() else ReadOnlyWeight(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            refuse_write()
        super().__setattr__(name, value)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in _STORED_NAMES:
            if type(stored := getattr(self, name)) is nn.Parameter:
                self.register_parameter(name, Codes(stored, requires_grad=False))

    def _operands(self) -> tuple[None, tuple[Tensor, Tensor]]:
        return None, (self.weight_codes, self.weight_scales.view(torch.float32))

    def _decoded(self) -> Tensor:
        options = self.fp8_recipe, self.weight_like.dtype
        return cast(Tensor, fp8_ops.dequantize_op(*self._operands()[1], *options))

    def _load(self, weight: Tensor, must_be_exact: bool) -> None:
        weight = weight.to(self.weight_codes.device)
        # Encoding what was decoded could move a scale, by the rounding of a narrow dtype.
        if torch.equal(weight, self._decoded()):
            return
        codes, scales = _encoded(weight, self.fp8_recipe)
        if must_be_exact:
            stored = codes, scales.view(torch.float32), self.fp8_recipe, weight.dtype
            rounding = max(4 * torch.finfo(weight.dtype).eps, 1e-5)
            if not torch.allclose(fp8_ops.dequantize_op(*stored), weight, rounding, 0):
                refuse_write()
        self.weight_codes.copy_(codes)
        self.weight_scales.copy_(scales)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # The device may have no room for all weights at once.
        with torch.inference_mode(False):
            weight = self._decoded()
            entry = weight if weight.is_meta else StateEntry.of(weight.cpu(), self)
        destination[prefix + "weight"] = entry
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _STORED_NAMES:
            del destination[prefix + name]

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *lists: Any) -> None:
        _, missing, _, errors = lists
        weight, shape = state.pop(prefix + "weight", None), self.weight_codes.shape
        stored = self.weight_codes, self.weight_scales
        if weight is None:
            missing.append(prefix + "weight")
        elif weight.shape != shape:
            errors.append(f"size mismatch for {prefix}weight: {weight.shape} is not {shape}")
        elif metadata.get("assign_to_params_buffers"):
            stored, self.weight_like = _encoded(weight, self.fp8_recipe), weight.new_empty(0)
        else:
            stored = _encoded(weight.to(self.weight_codes.device), self.fp8_recipe)
        state.update(zip((prefix + name for name in _STORED_NAMES), stored, strict=True))
        super()._load_from_state_dict(state, prefix, metadata, *lists)


@functools.cache
def _class_for(kind: type, plain: type) -> Any:
    if plain is nn.Linear:
        return kind
    return type(f"Fp8{plain.__name__}", (kind, plain), {"_plain_class": plain})


def _blank_layer(kind: type, plain: type) -> object:
    return object.__new__(_class_for(kind, plain))


def _encoded(weight: Tensor, recipe: str) -> tuple[Tensor, Tensor]:
    codes, scales = fp8_ops.quantize_op(weight, recipe)
    return Codes(codes, requires_grad=False), Codes(scales.view(torch.int32), requires_grad=False)


def convert(layer: Any, recipe: str) -> None:
    layer.__class__, layer.fp8_recipe = _class_for(Fp8Linear, layer.__class__), recipe


def store_weight(layer: Any) -> None:
    stored, like = _encoded(layer.weight, layer.fp8_recipe), layer.weight.new_empty(0)
    del layer.weight
    layer.__class__ = _class_for(StoredFp8Linear, layer._plain_class)
    for name, tensor in zip(_STORED_NAMES, stored, strict=True):
        layer.register_parameter(name, tensor)
    layer.register_buffer("weight_like", like, persistent=False)


class Description(NamedTuple):
    """Mirrored by `Description` in the `lowtide-py` crate."""

    name: str
    in_features: int
    out_features: int
    picked: bool | None
    obstacle: tuple[str, str] | None
    # Its dtype, device and engine, whether it is frozen, and which storage it is in.
    weight: tuple[str, str, object, bool, int] | None


def describe(model: nn.Module, only: Callable[[str, nn.Linear], bool] | None) -> list[Description]:
    bypassed = {it.out_proj for it in model.modules() if isinstance(it, nn.MultiheadAttention)}

    def one(name: str, layer: nn.Linear) -> Description:
        obstacle = ("bypassed", "MultiheadAttention") if layer in bypassed else _obstacle(layer)
        picked = None if only is None else bool(only(name, layer))
        weight = None if obstacle else _describe_weight(layer.weight)
        return Description(name, layer.in_features, layer.out_features, picked, obstacle, weight)

    return [one(name, it) for name, it in model.named_modules() if isinstance(it, nn.Linear)]


def _obstacle(layer: nn.Linear) -> tuple[str, str] | None:
    if isinstance(layer, Fp8Linear):
        return "converted", layer.fp8_recipe
    if "forward" in vars(layer):
        return "own forward", "this layer"
    if type(layer).forward is not nn.Linear.forward:
        return "own forward", type(layer).__name__
    if parametrize.is_parametrized(layer):
        return "parametrized", ""
    if nn.parameter.is_lazy(layer.weight):
        return "lazy", ""
    if type(layer.weight) not in _PLAIN_TENSORS or layer.weight.layout is not torch.strided:
        return "subclass", "sparse tensor" if layer.weight.is_sparse else type(
            layer.weight
        ).__name__
    return None


def _describe_weight(weight: Tensor) -> tuple[str, str, object, bool, int]:
    dtype, engine = str(weight.dtype).removeprefix("torch."), fp8_kernels.engine_of(weight.device)
    is_frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad
    return dtype, str(weight.device), engine, is_frozen, _storage(weight)


def storages(model: nn.Module) -> list[int]:
    """Names the storage of each parameter and buffer, once for each place that holds it."""
    held = (
        itertools.chain(it._parameters.values(), it._buffers.values()) for it in model.modules()
    )
    return [_storage(it) for it in itertools.chain.from_iterable(held) if it is not None]


def _storage(tensor: Tensor) -> int:
    is_plain = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    return int(tensor.untyped_storage()._cdata) if is_plain else id(tensor)
