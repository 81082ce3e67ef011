"""Installs and undoes the patches in `table`, for any threads and in any order."""

import collections
import functools
import importlib
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._compat import interrupts, table

_INHERITED = object()


@dataclass
class _Replacement:
    value: object
    patches: tuple[table.Patch, ...]
    # What its owner had in its place, and what that gave on lookup.
    covered: object
    original: object


class _Method:
    """A wrapper that equals the method of `Tensor` that it wraps.

    PyTorch looks a method up by name for `__torch_function__`, whose tables are keyed on it.
    """

    def __init__(self, wrapper: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original)
        self._wrapper, self._original = wrapper, original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self._wrapper, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)


class _Attribute:
    """One attribute of PyTorch, and the patches that are on it."""

    def __init__(self, target: str) -> None:
        self._owner, self._name = table.owner_of(target)
        self.patches: list[table.Patch] = []
        # The same objects come back at each step, so compiled code's guards on them hold.
        self._made: collections.deque[_Replacement] = collections.deque(maxlen=64)

    def refresh(self) -> None:
        """Another library's wrapper around ours stays, and ours then only passes calls on."""
        now = vars(self._owner).get(self._name, _INHERITED)
        ours = next((it for it in self._made if it.value is now), None)
        covered = ours.covered if ours else now
        if self.patches:
            original = ours.original if ours else getattr(self._owner, self._name, None)
            setattr(self._owner, self._name, self._replacement(covered, original))
        elif ours and covered is _INHERITED:
            delattr(self._owner, self._name)
        elif ours:
            setattr(self._owner, self._name, covered)

    def _replacement(self, covered: object, original: object) -> object:
        patches = tuple(self.patches)
        for made in self._made:
            if made.original is original and made.covered is covered and made.patches == patches:
                return made.value
        value: Any = original
        for patch in patches:
            value = pkgutil.resolve_name(f"lowtide.{patch.wrapper}")(value)
        value = staticmethod(value) if isinstance(covered, staticmethod) else value
        if self._owner is torch.Tensor and not isinstance(value, staticmethod):
            value = _Method(value, original)
        self._made.append(_Replacement(value, patches, covered, original))
        return value


_lock = threading.RLock()
_attributes: dict[str, _Attribute] = {}
_users: collections.Counter[table.Feature] = collections.Counter()


@interrupts.contextmanager
def installed(feature: table.Feature) -> Iterator[None]:
    """A feature's patches are on from its first user's entry to its last user's exit."""
    if feature.is_read_by_dynamo:
        importlib.import_module("torch._dynamo")
    try:
        _count(feature, 1)
        yield
    finally:
        # An attachment that is never removed ends with the interpreter, which imports no more.
        if not sys.is_finalizing():
            _count(feature, -1)


def is_installed(feature: table.Feature) -> bool:
    return _users[feature] > 0


def _count(feature: table.Feature, change: int) -> None:
    with _lock:
        _users[feature] += change
        if _users[feature] != max(change, 0):
            return
        for patch in feature.patches:
            if (attribute := _attributes.get(patch.target)) is None:
                attribute = _attributes[patch.target] = _Attribute(patch.target)
            others = [it for it in attribute.patches if it is not patch]
            attribute.patches = [*others, patch] if change > 0 else others
            attribute.refresh()


class WithHook(collections.UserDict[int, Callable[..., Any]]):
    """Stands in for a dictionary of PyTorch's global hooks, and lists one more.

    Adding to the real one would break the loop of any thread that is running its hooks.
    """

    def __init__(self, hooks: dict[int, Callable[..., Any]], hook: Callable[..., Any]) -> None:
        self.data, self._hook = hooks, hook

    def values(self) -> Any:
        return [*self.data.values(), self._hook]
