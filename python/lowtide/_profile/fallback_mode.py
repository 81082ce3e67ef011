"""A profile where the allocators cannot be hooked: macOS, Windows, or `LOWTIDE_NO_HOOK=1`.

A dispatch mode counts the results of forward ops. An accelerator's own totals, sampled, give the
rest.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from lowtide import _native
from lowtide._compat import C, interrupts, patches, table
from lowtide._profile import probes
from lowtide._torch import bindings, describe, devices, dispatcher, heap_scan, modes, storages

NOTE = (
    "The allocators are not hooked here, so op results and gradients are counted but kernel "
    "workspaces are not. On an accelerator, totals sampled every millisecond make up the rest."
)
_SAMPLE_SECONDS = 0.001


class _FallbackMode(modes.Mode):
    is_passive = True

    def __init__(self, profiler: _native.profile.Profiler) -> None:
        super().__init__()
        self.profiler = profiler
        self.finalizers: dict[tuple[str, int], Any] = {}
        self._lazy_bit_keys = bindings.key_set("Conjugate", "Negative", "ZeroTensor")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if probes.has_handler(types):
            return NotImplemented
        run = functools.partial(self._run, func, args, kwargs or {})
        is_op = isinstance(func, torch._ops.OpOverload)
        result = _native.as_dispatched(run) if is_op else run()
        self.count(_pytree.tree_leaves(result))
        self.sample()
        self.profiler.after(str(func))
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Without the hooks, a handler has lazy conjugation off, which some kernels use inside.
        excluded = C._dispatch_tls_local_exclude_set() - self._lazy_bit_keys
        is_foreign = isinstance(func, torch._ops.OpOverload) and func.namespace != "aten"
        with (
            C._ForceDispatchKeyGuard(C._dispatch_tls_local_include_set(), excluded),
            # An op that came from C++ would meet `__torch_function__` here for the first time.
            C.DisableTorchFunction() if func.namespace == "aten" else contextlib.nullcontext(),
        ):
            return (describe.runner(func) if is_foreign else func)(*args, **kwargs)

    def count(self, tensors: list[Any]) -> None:
        with C.DisableTorchFunction():
            for part in (part for it in tensors for part in heap_scan.plain_parts(it)):
                self.count_storage(part.untyped_storage())

    def count_storage(self, storage: torch.UntypedStorage) -> None:
        heap_scan.count(storage)
        place = str(storage.device), storages.address_of(storage)
        if storage.device.type in ("cuda", "mps") and place[1] and place not in self.finalizers:
            self.profiler.report(*place, storage.nbytes())
            self.finalizers[place] = interrupts.finalize(storage, self._forget, place)

    def _forget(self, place: tuple[str, int]) -> None:
        del self.finalizers[place]
        self.profiler.report(*place, 0)

    def sample(self) -> None:
        for device in devices.accelerators_in_use():
            self.profiler.sample(str(device.torch_device), *device.totals())

    @interrupts.contextmanager
    def in_backward(self, leaves: list[torch.Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(modes.suspended(self))
            stack.callback(self._end_backward, leaves)
            if devices.accelerators_in_use():
                stack.enter_context(_repeating(self.sample))
            yield

    def _end_backward(self, leaves: list[torch.Tensor]) -> None:
        self.count([leaf.grad for leaf in leaves])
        self.sample()
        self.profiler.after(None)


def without_mode(engine: Callable[..., Any]) -> Callable[..., Any]:
    """With a mode on, derivative formulas would round differently."""

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        mode = next((it for it in modes.stack() if isinstance(it, _FallbackMode)), None)
        if mode is None:
            return engine(outputs, *args, **kwargs)
        with mode.in_backward(_leaves_of(outputs)):
            return run_backward(outputs, *args, **kwargs)

    return run_backward


def _leaves_of(outputs: Any) -> list[torch.Tensor]:
    waiting = [it.grad_fn if isinstance(it, torch.Tensor) else it.node for it in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if isinstance(node, C._functions.AccumulateGrad)]


@interrupts.contextmanager
def _repeating(work: Callable[[], None]) -> Iterator[None]:
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(_SAMPLE_SECONDS):
            work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


@interrupts.contextmanager
def watching(profiler: _native.profile.Profiler) -> Iterator[None]:
    """Feeds `profiler` from this thread's ops."""
    dispatcher.hide(_FallbackMode)
    mode = _FallbackMode(profiler)
    try:
        for storage in heap_scan.all_storages():
            mode.count_storage(storage)
        mode.sample()
        profiler.end_opening()
        with patches.installed(table.UNHOOKED_PROFILE), mode:
            yield
    finally:
        for finalizer in list(mode.finalizers.values()):
            finalizer.detach()
