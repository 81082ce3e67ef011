"""Follows an estimate's work into other threads, since a dispatch mode covers only one."""

import concurrent.futures
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from lowtide._compat import interrupts

Function = Callable[..., Any]
_thread = threading.local()
# The estimates that are running, on any thread.
_running: list["Followers"] = []


class Followers:
    """The threads of one estimate. `emulating` sets a thread up for it."""

    def __init__(self, emulating: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._emulating = emulating
        # A thread that could not be followed has worked on tensors without data.
        self.has_missed_work = False
        self.has_unfinished_work = False
        # For each thread or task that was started, whether it has ended.
        self.endings: list[Callable[[], bool]] = []

    @interrupts.contextmanager
    def following(self) -> Iterator[None]:
        _running.append(self)
        try:
            with self._joined():
                yield
        finally:
            self.has_unfinished_work = not all(has_ended() for has_ended in self.endings)
            _running.remove(self)

    @interrupts.contextmanager
    def _joined(self) -> Iterator[None]:
        with self._emulating(), _led_by(self):
            yield

    def run(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        is_due = self in _running and _leader() is None
        with self._joined() if is_due else contextlib.nullcontext():
            return function(*args, **kwargs)


def _leader() -> Followers | None:
    followers: Followers | None = getattr(_thread, "followers", None)
    return followers


@interrupts.contextmanager
def _led_by(followers: Followers | None) -> Iterator[None]:
    outer, _thread.followers = _leader(), followers
    try:
        yield
    finally:
        _thread.followers = outer


def starting(start: Function) -> Function:
    """Wraps `Thread.start`."""

    @functools.wraps(start)
    def start_followed(thread: Any) -> Any:
        if (followers := _leader()) is not None:
            thread.run = functools.partial(followers.run, thread.run)
            # Progress bars and data loaders leave daemons behind.
            followers.endings.append(lambda: thread.daemon or not thread.is_alive())
        return start(thread)

    return start_followed


def submitting(submit: Function) -> Function:
    """Wraps `ThreadPoolExecutor.submit`. Its threads may outlive the estimate, or precede it."""

    @functools.wraps(submit)
    def submit_followed(
        pool: concurrent.futures.Executor, function: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        if (followers := _leader()) is not None:
            function = functools.partial(followers.run, function)
        with _led_by(None):
            future = submit(pool, function, *args, **kwargs)
        if followers is not None:
            # To hold the future would keep its result alive.
            held = weakref.ref(future)
            followers.endings.append(lambda: (it := held()) is None or it.done())
        return future

    return submit_followed


def noticing(real: Function) -> Function:
    """Wraps a module's call or a backward, which is how other threads' work shows."""

    @functools.wraps(real)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _leader() is None:
            tensors = _pytree.tree_leaves((args, kwargs))
            if any(isinstance(it, torch.Tensor) and it.is_meta for it in tensors):
                for followers in list(_running):
                    followers.has_missed_work = True
        return real(*args, **kwargs)

    return noticed
