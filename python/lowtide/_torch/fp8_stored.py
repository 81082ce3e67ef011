"""The three ways in which a stored weight can be reached. None of them loses or misreads a write.

Pickled models name this module, so it must not move.
"""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from lowtide._compat import C


class Codes(nn.Parameter):
    """FP8 codes, or the bits of their scales, as integers.

    Code that averages parameters takes them for numbers, and truncates the result. An average of
    equal weights is to change nothing, and any other has no meaning.
    """

    # It has no values yet, as while an offloader has the real ones elsewhere.
    _is_blank = False

    def _take(self, other: Any) -> None:
        if isinstance(other, Codes) or self.is_meta or self._is_blank:
            self.copy_(other)
            self._is_blank = False
            return
        now = self.float()
        if not torch.allclose(torch.as_tensor(other).to(now), now, rtol=1e-5, atol=1e-4):
            refuse_write()

    @classmethod
    def _update(cls, func: Any, args: Any, kwargs: Any) -> None:
        """Does in-place arithmetic on a copy, to see whether it would change anything."""
        target = args[0][0] if isinstance(args[0], list) else args[0]
        if not isinstance(target, cls):
            func(*args, **kwargs)
            return
        args, kwargs = _pytree.tree_map_only(cls, Tensor.float, (args, kwargs))
        func(*args, **kwargs)
        target._take(_pytree.tree_leaves(args)[0])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _codes, (self.as_subclass(Tensor),)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            # Under a mode, as in `with torch.device(...)`, Dynamo would come back here without end.
            with C.DisableTorchFunction():
                return func(*args, **(kwargs or {}))
        with C.DisableTorchFunctionSubclass():
            first: Any = args[0] if args else None
            if func is torch._foreach_copy_:
                for target, source in zip(first, args[1], strict=True):
                    target._take(source) if isinstance(target, cls) else target.copy_(source)
                return first
            if func in _FOREACH_ARITHMETIC:
                for at in range(len(first)):
                    own = [[it[at]] if isinstance(it, list | tuple) else it for it in args]
                    cls._update(func, own, kwargs or {})
                return first
            if not isinstance(first, cls):
                return func(*args, **(kwargs or {}))
            if _is_arithmetic(func):
                cls._update(func, args, kwargs or {})
                return first
            if func is Tensor.copy_ or (func == _SET_DATA and args[1].dtype is not first.dtype):
                first._take(args[1])
                return first if func is Tensor.copy_ else None
            if func == _SET_DATA:
                if not (isinstance(args[1], cls) or first._is_blank) and _are_alike(*args):
                    first._take(args[1].to(first.device))
                first._is_blank = getattr(args[1], "_is_blank", False)
            if func in (torch.empty_like, torch.zeros_like) and "dtype" not in (kwargs or {}):
                blank = _codes(func(*args, **(kwargs or {})))
                blank._is_blank = True
                return blank
            if func is Tensor.__setitem__:
                return (
                    _codes(first[args[1]])._take(args[2])
                    if not isinstance(args[2], cls)
                    else func(*args)
                )
            result = func(*args, **(kwargs or {}))
            keeps_meaning = func in _COPIES and result is not first and result.dtype is first.dtype
            return _codes(result) if keeps_meaning else result


def _is_arithmetic(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name == "__itruediv__" or (name.endswith("_") and not name.endswith(_NOT_ARITHMETIC))


def _are_alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and not (a.is_meta or b.is_meta)


def _codes(tensor: Tensor) -> Codes:
    return Codes(tensor, requires_grad=False)


class _Link:
    """Ties a decoded weight to its layer."""

    def __init__(self, whole: Tensor, layer: Any) -> None:
        self._whole, self._layer, self._seen = whole, weakref.ref(layer), _checksum(whole)

    def write(self, count: int, is_load: bool) -> None:
        """`count` elements have been written."""
        if (layer := self._layer()) is None:
            return
        is_replaced = is_load and count == self._whole.numel()
        if not is_replaced and not torch.equal(self._seen, _checksum(layer._decoded())):
            raise RuntimeError(
                "this FP8 weight has changed since its state dict was taken, and a write to the "
                "old entry would undo that\nhelp: call state_dict() again"
            )
        try:
            layer._load(self._whole, must_be_exact=not is_load)
        except RuntimeError:
            self._whole.copy_(layer._decoded())
            raise
        self._seen = _checksum(layer._decoded())


def _checksum(weight: Tensor) -> Tensor:
    return weight.cpu().contiguous().view(torch.int16).sum(1, dtype=torch.int16)


class StateEntry(Tensor):
    """The decoded weight in a state dict, or a view of it. A write to it reaches the layer.

    `copy_` loads a weight, as `load_state_dict` does. Other writes must leave values that FP8 can
    hold, or a small change such as an adapter's would be rounded away.
    """

    _link: _Link

    @classmethod
    def of(cls, whole: Tensor, layer: nn.Module) -> Self:
        return cls._linked(whole, _Link(whole, layer))

    @classmethod
    def _linked(cls, view: Tensor, link: _Link) -> Self:
        entry = view.as_subclass(cls)
        entry._link = link
        return entry

    def _plain(self) -> Tensor:
        with C.DisableTorchFunction():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = self._plain().clone().requires_grad_(self.requires_grad)
        is_weight = isinstance(self, nn.Parameter)
        return memo.setdefault(
            id(self), nn.Parameter(copy, copy.requires_grad) if is_weight else copy
        )

    def numpy(self, *, force: bool = False) -> Any:
        array = self._plain().numpy(force=force)
        array.flags.writeable = False
        return array

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        entries = [it for it in _pytree.tree_leaves((args, kwargs)) if isinstance(it, cls)]
        with C.DisableTorchFunctionSubclass():
            if func == _SET_DATA and isinstance(args[0], cls):
                refuse_write()
            versions = [it._version for it in entries]
            result = func(*args, **(kwargs or {}))
            for entry, version in zip(entries, versions, strict=True):
                if entry._version != version:
                    entry._link.write(entry.numel(), is_load=func in _LOADS)

            def linked(value: Any) -> Any:
                is_plain = type(value) is Tensor and value.layout is torch.strided
                for entry in entries if is_plain and func != _GET_BASE else ():
                    if value.untyped_storage() is entry.untyped_storage():
                        return cls._linked(value, entry._link)
                return value

            is_several = type(result) in (tuple, list)
            return type(result)(map(linked, result)) if is_several else linked(result)


_SET_DATA, _GET_BASE = Tensor.data.__set__, Tensor._base.__get__  # type: ignore[attr-defined,union-attr]
_COPIES = (
    *(Tensor.data.__get__, Tensor.detach, Tensor.clone, Tensor.to, Tensor.cpu, Tensor.cuda),  # type: ignore[attr-defined]
    *(Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.flatten, Tensor.narrow, Tensor.t),
    *(Tensor.__getitem__, torch.clone, torch.detach),
)
_OPERATIONS = ("add_", "sub_", "mul_", "div_", "lerp_")
_NOT_ARITHMETIC = ("__", "copy_", "set_", "resize_", "detach_", "requires_grad_", "share_memory_")
_FOREACH_ARITHMETIC = {getattr(torch, f"_foreach_{it}") for it in _OPERATIONS}
_LOADS = (Tensor.copy_, torch._foreach_copy_)


class ReadOnlyWeight(Tensor):
    """Stands for a stored weight, or a view of it, and is decoded only when an op reads it.

    A plain decoded copy would swallow writes, and so silently lose a merged adapter.
    """

    decode: Callable[[], Tensor]
    __torch_function__ = C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, source: Any) -> Any:
        is_layer = isinstance(source, nn.Module)
        like, dtype = (
            (source.weight_codes, source.weight_like.dtype) if is_layer else (source, None)
        )
        options = {"dtype": dtype or like.dtype, "device": like.device}
        weight = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), **options)
        weight.decode = source._decoded if is_layer else lambda: source
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_write()
        super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Stored as FP8: {self.decode()!r}"

    def tolist(self) -> Any:
        return self.decode().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decode().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.decode().clone())

    def requires_grad_(self, mode: bool = True) -> Any:
        self.requires_grad = mode
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = dict(zip((it.name for it in op._schema.arguments), args, strict=False))
        for name, value in (given | (kwargs or {})).items():
            is_ours = any(isinstance(it, cls) for it in _pytree.tree_leaves(value))
            if is_ours and C._SchemaInfo(op._schema).is_mutable(name):
                refuse_write()
        args, kwargs = _pytree.tree_map_only(cls, lambda it: it.decode(), (args, kwargs or {}))
        result = op(*args, **kwargs)
        return _pytree.tree_map_only(Tensor, cls, result) if op.is_view else result


def refuse_write() -> None:
    raise RuntimeError(
        "this weight is stored as FP8, so it cannot be changed, trained or averaged with another\n"
        "help: to merge an adapter or unfreeze, load the state dict into an unconverted model; in "
        "an EMA, skip the parameters that need no gradient"
    )
