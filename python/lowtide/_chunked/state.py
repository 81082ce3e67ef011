"""Puts back the Python state that extra calls of a function would change."""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lowtide._compat import C
from lowtide._torch import modes

# From a module to its hooks, to a hook, to the object that it belongs to, to a list there.
_DEPTH = 6
# A longer container holds data, and is not searched.
_MOST_SEARCHED = 64
_EMPTY = object()


class Snapshot:
    """The contents of the containers, variables and attributes near some objects."""

    def __init__(self) -> None:
        # It holds each object, so that no id is used again.
        self._seen: dict[int, tuple[object, int]] = {}
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._cells: list[tuple[types.CellType, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        # Each weight and buffer, and an alias of its data. Assigning to `.data` is no op.
        self._data: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.modules: dict[int, nn.Module] = {}

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        depth = _DEPTH if isinstance(value, nn.Module) else depth
        if self._seen.get(id(value), (None, 0))[1] < depth:
            self._seen[id(value)] = value, depth
            for part in self._note(value):
                self.add(part, depth - 1)

    def _note(self, value: Any) -> Iterator[Any]:
        """Notes what `value` holds, and yields the parts to search."""
        if isinstance(value, list | dict | set | collections.deque):
            self._containers.setdefault(id(value), (value, _contents(value)))
        if isinstance(value, list | dict | tuple):
            if len(value) <= _MOST_SEARCHED:
                yield from list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, types.FunctionType):
            yield from self._note_variables(value)
        elif isinstance(value, types.MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, nn.Module) or _is_users(type(value)):
            if isinstance(value, nn.Module):
                self.modules[id(value)] = value
                self._note_data(value)
                yield from (type(value).forward, *value._modules.values())
            attributes = getattr(value, "__dict__", {})
            self._containers.setdefault(id(attributes), (attributes, _contents(attributes)))
            yield from list(attributes.values())

    def _note_data(self, module: nn.Module) -> None:
        with modes.unseen():
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None and _is_ordinary(tensor):
                    self._data.setdefault(id(tensor), (tensor, tensor.data))

    def _note_variables(self, function: types.FunctionType) -> Iterator[Any]:
        if not _is_users(function):
            return
        for cell in function.__closure__ or ():
            self._cells.append((cell, contents := _in_cell(cell)))
            yield contents
        for name in function.__globals__.keys() & function.__code__.co_names:
            self._globals.append((function.__globals__, name, function.__globals__[name]))
            yield function.__globals__[name]
        yield from function.__defaults__ or ()

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        has_changed = False
        for container, then in self._containers.values():
            now = _contents(container)
            if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
                has_changed = True
                _refill(container, then)
        for cell, then in reversed(self._cells):
            if then is not _EMPTY:
                has_changed |= _in_cell(cell) is not then
                cell.cell_contents = then
        for variables, name, then in reversed(self._globals):
            has_changed |= variables.get(name) is not then
            variables[name] = then
        with modes.unseen():
            for tensor, data in self._data.values():
                if tensor.untyped_storage() is not data.untyped_storage():
                    has_changed, tensor.data = True, data
        return has_changed


def _is_ordinary(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter)
    return is_plain and tensor.layout is torch.strided and C._has_storage(tensor)


def _is_users(definition: Any) -> bool:
    """The state of PyTorch and of Python's own library, such as a queue's, is left alone."""
    package = str(definition.__module__).partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("torch", "lowtide", "numpy")
    return definition is types.SimpleNamespace or not is_library


def _in_cell(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _EMPTY


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
