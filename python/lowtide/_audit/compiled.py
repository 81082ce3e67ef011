"""Tells an audit when a graph that Dynamo has captured is about to run, and finds that graph."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lowtide._audit import graphs, tools

# Dynamo's reason for the `disable` that it puts around each compiled graph.
_REASON = "do not trace Dynamo-compiled graph"
# By what a backend has returned, the graph as it was given to the backend, which may change it.
_originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def remembering(compile: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `OutputGraph.call_user_compiler`."""

    def call_user_compiler(self: Any, module: Any, *args: Any) -> Any:
        original = None
        # A graph that cannot be copied or remembered is counted as unchecked.
        with contextlib.suppress(Exception):
            original = graphs.copy_of(module)
        compiled = compile(self, module, *args)
        with contextlib.suppress(TypeError):
            # `disable` unwraps it in this way.
            _originals[_owner(torch._dynamo.eval_frame.innermost_fn(compiled))] = original
        return compiled

    return call_user_compiler


def announcing(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps `_callback_from_stance`, which is all that runs between Dynamo's bytecode and a graph
    that may have been compiled before the audit."""

    def _callback_from_stance(callback: Any) -> Any:
        if callback is None and (auditor := tools.active()) is not None:
            caller = sys._getframe(1).f_locals
            if getattr(caller.get("self"), "msg", None) == _REASON and auditor.is_on_duty:
                auditor.check_compiled(_graph(caller["fn"], caller["args"], caller["prior"]))
        return choose(callback)

    return _callback_from_stance


def _owner(compiled: Any) -> Any:
    return compiled.__self__ if inspect.ismethod(compiled) else compiled


def _graph(compiled: Any, args: tuple[Any, ...], callback: Any) -> graphs.Graph | None:
    # AOTAutograd, and so Inductor, leaves a method of the graph on what it returns.
    module = _owner(getattr(compiled, "zero_grad", None))
    with contextlib.suppress(TypeError, KeyError):
        module = _originals[_owner(compiled)]
    plain = (torch.Tensor, torch.nn.Parameter, int, float, bool)
    if not isinstance(module, torch.fx.GraphModule) or any(type(it) not in plain for it in args):
        return None
    backend = torch._dynamo.eval_frame.innermost_backend(callback)
    is_on_device = any(isinstance(it, torch.Tensor) and not it.is_cpu for it in args)
    # A CUDA graph's second run would overwrite the results of its first.
    if is_on_device and (_wants_cuda_graphs(backend) or not tools.has_room_on_device()):
        return None
    return graphs.Graph(module, compiled, args, backend)


def _wants_cuda_graphs(backend: Any) -> bool:
    is_set = getattr(backend, "config", {}).get("triton.cudagraphs")
    is_named = getattr(backend, "compiler_name", None) == "cudagraphs"
    return bool(is_set or is_named or torch._inductor.config.triton.cudagraphs)
