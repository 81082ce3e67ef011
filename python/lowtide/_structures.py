"""Takes arguments and outputs apart, and puts them together again with other contents."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from typing import Any, NamedTuple

import torch

# Makes an object like the original, taking its leaves from an iterator.
Builder = Callable[[Iterator[Any]], Any]


@dataclasses.dataclass
class Leaf:
    """Mirrored by `Described` in the `lowtide-py` crate."""

    path: list[str]
    position: int | None
    value: Any

    @property
    def shape(self) -> tuple[int, ...] | None:
        return tuple(self.value.shape) if isinstance(self.value, torch.Tensor) else None

    @property
    def length(self) -> int | None:
        value = self.value
        is_array = not isinstance(value, torch.Tensor) and bool(getattr(value, "ndim", 0))
        is_list = isinstance(value, list | tuple | range)
        return len(value) if isinstance(value, Sized) and (is_list or is_array) else None


class Rows(NamedTuple):
    """The batch size, and the path of the tensor that gave it."""

    path: list[str]
    size: int


def take_apart(
    value: Any, path: list[str], position: int | None, leaves: list[Leaf], rows: Rows | None = None
) -> Builder:
    """Appends the leaves of `value`. A list of samples, or one without tensors, is one leaf."""
    parts = _parts(value)
    inner: list[Leaf] = []
    builders = {
        key: take_apart(part, [*path, str(key)], position, inner, rows)
        for key, part in parts.items()
    }
    shapes = [leaf.shape for leaf in inner if leaf.shape is not None]
    has_samples = (
        rows is not None
        and len(parts) == rows.size
        and rows.path[: len(path)] != path
        and any(shape[:1] != (rows.size,) for shape in shapes)
    )
    # A default collation turns a field of several strings into lists of the batch's length.
    has_fields = rows and len(parts) != rows.size and any(it.length == rows.size for it in inner)
    if not parts or (type(value) in (list, tuple) and (has_samples or not (shapes or has_fields))):
        leaves.append(Leaf(path, position, value))
        return next
    leaves += inner
    remake = _remaker(value)
    return lambda new: remake({key: build(new) for key, build in builders.items()})


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


class _Attribute(str):
    """The name of a part that is an attribute, and not an item."""


def _parts(value: Any) -> dict[Any, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, Mapping):
        # A tensor that is only an attribute is as much per sample as the items are.
        tensors = {key for key, it in attributes.items() if isinstance(it, torch.Tensor)}
        return {_Attribute(key): attributes[key] for key in sorted(tensors - set(value))} | dict(
            value.items()
        )
    if _is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return {_Attribute(key): getattr(value, key) for key in (*names, *attributes)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _remaker(value: Any) -> Callable[[dict[Any, Any]], Any]:
    kind: Any = type(value)
    if isinstance(value, list | tuple):
        make = getattr(kind, "_make", kind)
        return lambda parts: make(list(parts.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return lambda parts: kind(parts)

    # Some dicts offer their items as attributes too.
    attributes = getattr(value, "__dict__", {}).items() if isinstance(value, Mapping) else ()
    mirrored = {key for key, it in attributes if key in value and value[key] is it}

    # Filling a copy keeps whatever else it carries, and runs no constructor's checks.
    def remake(parts: dict[Any, Any]) -> Any:
        new = copy.copy(value)
        if isinstance(value, UserDict):
            new.data = {}
        for key, part in parts.items():
            if not isinstance(key, _Attribute):
                new[key] = part
            if isinstance(key, _Attribute) or key in mirrored:
                object.__setattr__(new, key, part)
        return new

    return remake
