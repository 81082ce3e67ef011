"""Tells the tape of each backward, and runs it with the recorder's mode off."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowtide._compat import C, interrupts
from lowtide._torch import modes

# The engine's, after the outputs.
_PARAMETERS = (
    "grad_tensors",
    "keep_graph",
    "create_graph",
    "inputs",
    "allow_unreachable",
    "accumulate_grad",
)
# The recorders whose backward is running.
_running: list[Any] = []


def without_mode(engine: Callable[..., Any]) -> Callable[..., Any]:
    """With a mode on, derivative formulas round differently and stop accumulating in place."""

    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(engine, outputs, *args, **kwargs)
        if (recorder := modes.active()) is None:
            return run()
        given = dict(zip(_PARAMETERS, args, strict=False), **kwargs)
        retain_graph, create_graph, accumulates = (
            bool(given.get(it)) for it in ("keep_graph", "create_graph", "accumulate_grad")
        )
        options = (retain_graph, create_graph, len(given.get("inputs") or ()), accumulates)
        with C.DisableTorchFunction():
            nodes = [it.grad_fn if isinstance(it, torch.Tensor) else it.node for it in outputs]
        with _in_backward(recorder, create_graph):
            return recorder.run_backward(run, [it for it in nodes if it is not None], options)

    return run_backward


@interrupts.contextmanager
def _in_backward(recorder: Any, create_graph: bool) -> Iterator[None]:
    # The engine copies the hooks for each node, and takes the GIL to do so.
    needs_hooks = create_graph or recorder.may_save_in_backward()
    _running.append(recorder)
    try:
        with (
            modes.suspended(recorder),
            _threads_for(recorder, create_graph),
            contextlib.nullcontext() if needs_hooks else modes.hooks_suspended(),
        ):
            yield
    except BaseException as error:
        if recorder.after_backward:
            recorder.after_backward(error)
        raise
    finally:
        _running.remove(recorder)
    if recorder.after_backward:
        recorder.after_backward(None)


def _threads_for(recorder: Any, create_graph: bool) -> contextlib.AbstractContextManager[object]:
    """Keeps backward on this thread if a replay on autograd's might choose another kernel."""
    # Each thread numbers the nodes that it makes, and those numbers decide the order of a second
    # backward's sums.
    if recorder.is_thread_bound() and not create_graph:
        return torch.autograd.set_multithreading_enabled(False)
    return contextlib.nullcontext()


def settle_checksums() -> None:
    """Inside a backward, raises now for any replay that has gone wrong."""
    # This may be autograd's thread, which has no mode to say whose backward it is.
    if (task := C._current_graph_task_id()) != -1:
        for recorder in list(_running):
            recorder.settle_checksums(task)
