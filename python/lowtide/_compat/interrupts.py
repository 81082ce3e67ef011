"""Keeps Ctrl-C out of changes to PyTorch's state. It arrives as soon as the change is whole."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar, cast

from lowtide import _native

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
T = TypeVar("T")


def uninterrupted(function: F) -> F:
    """For a short function or method. Signal handlers wait until it has returned."""
    return cast(F, functools.update_wrapper(_native.Uninterrupted(function), function))


class _Manager(Generic[T]):
    def __init__(self, manager: contextlib.AbstractContextManager[T]) -> None:
        self._manager = manager

    @uninterrupted
    def __enter__(self) -> T:
        return self._manager.__enter__()

    @uninterrupted
    def __exit__(self, *exception: Any) -> Any:
        return self._manager.__exit__(*exception)


@contextlib.contextmanager
def _driving(steps: Iterator[T]) -> Iterator[T]:
    """Dynamo would compile contextlib's frames if it found tensors among their arguments."""
    return steps


def contextmanager(
    function: Callable[P, Iterator[T]],
) -> Callable[P, contextlib.AbstractContextManager[T, None]]:
    """Like contextlib's, but only the body of the `with` block can be interrupted."""

    @functools.wraps(function)
    def manager(*args: P.args, **kwargs: P.kwargs) -> _Manager[T]:
        return _Manager(_driving(function(*args, **kwargs)))

    return manager


class finalize(weakref.finalize):  # type: ignore[type-arg]
    """Python drops an interrupt that lands in a finalizer."""

    __call__ = uninterrupted(weakref.finalize.__call__)
