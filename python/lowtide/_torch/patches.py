"""The changes to PyTorch that recording needs. They last only while some thread records.

Each acts only on a thread whose mode stack has a recorder, and otherwise calls the original.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowtide._torch import C, compiled, functions, modes, optimizers, parallel, sharing

_POINTER_METHODS = (
    (torch.Tensor, "data_ptr"),
    (torch.Tensor, "numpy"),
    (torch.Tensor, "apply_"),
    (torch.Tensor, "map_"),
    (torch.Tensor, "__dlpack__"),
    (torch.UntypedStorage, "data_ptr"),
)
# The recorders whose backward is running.
_in_backward: list[Any] = []


def _install(stack: contextlib.ExitStack) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        if name in vars(owner):
            stack.callback(setattr, owner, name, original)
        else:
            stack.callback(delattr, owner, name)
        setattr(owner, name, wrapper(original))

    wrap(torch.autograd, "_engine_run_backward", _without_mode)
    wrap(torch.autograd.graph, "disable_saved_tensors_hooks", _without_hooks)
    wrap(torch.autograd.function.FunctionCtx, "save_for_backward", functions.remembering_originals)
    for owner, name in _POINTER_METHODS:
        wrap(owner, name, _exposing)
    if graph_type := compiled.graph_type():
        wrap(graph_type, "__call__", compiled.as_one_op)
    for owner, name, wrapper in parallel.sharding_wrappers() or ():
        wrap(owner, name, wrapper)
    stack.callback(register_optimizer_step_pre_hook(_announce_update).remove)


installed = sharing.SharedChanges(_install)


def _without_mode(engine: Callable[..., Any]) -> Callable[..., Any]:
    """With a mode on, derivative formulas round differently and stop accumulating in place."""

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(engine, outputs, *args, **kwargs)
        if (recorder := modes.active()) is None:
            return run()
        _, retain_graph, create_graph, inputs = args[:4]
        accumulates = kwargs.get("accumulate_grad", True)
        options = (bool(retain_graph), bool(create_graph), len(inputs), accumulates)
        nodes = [it.grad_fn if isinstance(it, torch.Tensor) else it.node for it in outputs]
        roots = [it for it in nodes if it is not None]
        # The engine copies the hooks for each node, and takes the GIL to do so.
        needs_hooks = create_graph or recorder.may_save_in_backward()
        try:
            _in_backward.append(recorder)
            with (
                modes.suspended(recorder),
                _threads_for(recorder, create_graph),
                contextlib.nullcontext() if needs_hooks else modes.hooks_suspended(),
            ):
                result = recorder.run_backward(run, roots, options)
        except BaseException as error:
            if recorder.after_backward:
                recorder.after_backward(error)
            raise
        finally:
            _in_backward.remove(recorder)
        if recorder.after_backward:
            recorder.after_backward(None)
        return result

    return run_backward


def _threads_for(recorder: Any, create_graph: bool) -> contextlib.AbstractContextManager[object]:
    """Keeps backward on this thread if a replay on autograd's might choose another kernel."""
    # Each thread numbers the nodes that it makes, and those numbers decide the order of a second
    # backward's sums.
    if recorder.is_thread_bound() and not create_graph:
        return torch.autograd.set_multithreading_enabled(False)
    return contextlib.nullcontext()


def _without_hooks(disable: Callable[[str], Any]) -> Callable[[str], Any]:
    """`torch.func` refuses to run under saved-tensor hooks."""

    @contextlib.contextmanager
    def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
        with modes.hooks_suspended(), disable(error_message):
            yield

    return disable_saved_tensors_hooks


@functools.cache
def _exposing(method: Callable[..., Any]) -> Callable[..., Any]:
    """Whoever has a raw pointer can write without the dispatcher's knowledge."""

    @functools.wraps(method)
    def exposing(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (recorder := modes.active()) is not None:
            with contextlib.suppress(RuntimeError), C.DisableTorchFunction():  # It has no storage.
                recorder.expose(self.untyped_storage() if isinstance(self, torch.Tensor) else self)
        return method(self, *args, **kwargs)

    return exposing


def _announce_update(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # An optimizer in a gradient hook must not apply what a wrong replay has made. It runs on
    # autograd's thread, which has no mode to say whose backward this is.
    if (task := C._current_graph_task_id()) != -1:
        for running in list(_in_backward):
            running.settle_checksums(task)
    recorder = modes.active()
    # An unmarked step is only open now if it has a graph left, and the update is no part of it.
    if recorder is not None and recorder.device is not None and not recorder.after_backward:
        recorder.before_update(optimizers.new_state_bytes(optimizer, recorder.device.torch_device))
