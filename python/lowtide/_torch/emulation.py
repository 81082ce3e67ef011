"""Runs a function on the meta device, and tells the emulator of each op."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.fx.experimental._config
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import _foreach_utils, _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lowtide import _native
from lowtide._torch import C, bindings, kernels, modes, probes

aten = torch.ops.aten
_HELP = (
    "help: this ran inside lowtide.estimate, where tensors have no data. Put everything on the "
    "device that the function is given, and use fixed sizes where a size depends on values."
)
_MOST_LINES_NAMED = 3
# PyTorch is patched for the whole process, so estimates take turns.
_turn = threading.RLock()


class _Emulation(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, emulator: _native.profile.Emulator, libraries: tuple[str, ...]) -> None:
        TorchDispatchMode.__init__(self)
        self._emulator, self._libraries = emulator, libraries
        self._reading_lines: dict[str, None] = {}
        self._other_devices: set[str] = set()
        self._has_budget = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if probes.has_handler(types):
            return NotImplemented
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and _is_composite(func):
            # Autograd, which is off, would have taken it apart.
            with self, C._SetExcludeDispatchKeyGuard(kernels.KEY, False):
                return func._op_dk(C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = self._read(func, args, kwargs)
        if result is None:
            result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.device.type not in ("cpu", "meta"):
            self._other_devices.add(str(result.device))
        self._has_budget |= modes.hooks_are_ours()
        node = C._current_autograd_node()
        place = (None if node is None else node._sequence_nr(), not C._is_fwd_grad_enabled())
        with C.DisableTorchFunction():
            self._emulator.op(func, args, kwargs, result, place)
        return result

    def _read(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an op that brings values to the host, which are taken to be zeros."""
        result: Any
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            result = torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        elif func in (aten.equal.default, aten.allclose.default) and args[0].is_meta:
            result = args[0].shape == args[1].shape
        elif func is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            result = args[0].zero_()
        elif func is aten._to_copy.default and args[0].is_meta and _is_host(kwargs.get("device")):
            result = torch.zeros_like(args[0], dtype=kwargs.get("dtype"), device="cpu")
        else:
            return None
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(self._libraries):
            frame = frame.f_back
        self._reading_lines[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"] = None
        return result

    def assumptions(self) -> Iterator[str]:
        if lines := list(self._reading_lines):
            more = " and elsewhere" if len(lines) > _MOST_LINES_NAMED else ""
            yield (
                f"The code reads values ({', '.join(lines[:_MOST_LINES_NAMED])}{more}). Each was "
                "taken to be 0 or False, so a real run may take other branches."
            )
        for device in sorted(self._other_devices):
            yield f"Tensors on {device} are not counted: use the device that the function is given."
        if self._has_budget:
            yield "lowtide's budgets and checkpoints drop nothing here: these are plain steps."


@functools.cache
def _is_composite(op: Any) -> bool:
    is_registered = isinstance(op, torch._ops.OpOverload) and C._dispatch_has_kernel(op.name())
    key = C.DispatchKey.CompositeImplicitAutograd
    return is_registered and bool(C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def _is_host(device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu"


def _as_cuda(device_type: Any) -> Any:
    return "cuda" if device_type == "meta" else device_type


def _pretend(stack: contextlib.ExitStack, emulator: Any, fronts: kernels.Kernels) -> None:
    """Makes PyTorch's Python treat the meta device as a GPU."""

    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        stack.enter_context(probes.wrapped(owner, name, wrapper))

    def start_autocast(init: Any, self: Any, device_type: Any, *args: Any, **kwargs: Any) -> None:
        init(self, _as_cuda(device_type), *args, **kwargs)

    def ask_autocast(ask: Any, *args: Any, **kwargs: Any) -> Any:
        return ask(*map(_as_cuda, args), **_pytree.tree_map(_as_cuda, kwargs))

    def clear_casts(clear: Any) -> None:
        clear()
        fronts.casts.clear()

    def run_backward(engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = engine(*args, **kwargs)
        if C._current_graph_task_id() == -1 and threading.get_ident() == thread:
            emulator.end_backward()
        return result

    def format_tensor(original: Any, tensor: torch.Tensor, spec: str) -> Any:
        is_number = tensor.is_meta and tensor.dim() == 0
        return format(tensor.item(), spec) if is_number else original(tensor, spec)

    thread = threading.get_ident()
    wrap(torch.autograd, "_engine_run_backward", run_backward)
    wrap(torch.Tensor, "__format__", format_tensor)
    wrap(torch.autocast, "__init__", start_autocast)
    wrap(torch, "is_autocast_enabled", ask_autocast)
    wrap(torch, "get_autocast_dtype", ask_autocast)
    wrap(torch, "clear_autocast_cache", clear_casts)
    wrap(torch.cuda.amp.common, "amp_definitely_not_available", lambda _: False)
    wrap(torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True)
    wrap(torch.cuda, "synchronize", lambda *args, **kwargs: None)
    wrap(torch.utils.checkpoint, "_infer_device_type", lambda infer, *args: _as_cuda(infer(*args)))
    for module in (_foreach_utils, sys.modules[torch.optim.Optimizer.__module__]):
        for kind in ("foreach", "fused"):
            wrap(module, f"_get_{kind}_kernels_supported_devices", lambda get: [*get(), "meta"])

    # Otherwise `model.to(device)` would untie shared weights.
    future = torch.__future__
    swaps = future.get_swap_module_params_on_conversion()
    stack.callback(future.set_swap_module_params_on_conversion, swaps)
    future.set_swap_module_params_on_conversion(True)
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    config: Any = torch.fx.experimental._config
    stack.enter_context(config.patch(meta_nonzero_assume_all_nonzero=True))


def _locate(tensor: torch.Tensor) -> tuple[str, int]:
    return ("cuda:0", id(tensor.untyped_storage())) if tensor.is_meta else ("", 0)


def run(function: Callable[[torch.device], object], capacity: str, gpu: str) -> Any:
    """Calls `function`, and returns the emulator's findings."""
    _native.bind(bindings.Bindings())
    table = probes.Probes(_locate)
    major, minor = (int(part) for part in torch.__version__.split(".")[:2])
    caches = os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
    emulator = _native.profile.Emulator(table, capacity, gpu, (major, minor), caches)
    mode = _Emulation(emulator, (table.torch_folder, table.own_folder))
    fronts = kernels.Kernels(emulator)
    with _turn, contextlib.ExitStack() as stack:
        if C._dispatch_tls_is_dispatch_key_included(kernels.KEY):
            raise RuntimeError(
                "estimates do not nest\nhelp: call lowtide.estimate outside the other"
            )
        _pretend(stack, emulator, fronts)
        name_state = functools.partial(_name_state, emulator)
        stack.callback(register_optimizer_step_post_hook(name_state).remove)
        stack.enter_context(fronts.installed())
        stack.enter_context(mode)
        try:
            function(torch.device("meta"))
        except Exception as error:
            error.add_note("\n".join([*mode.assumptions(), _HELP]))
            raise
    assumptions = list(mode.assumptions())
    if fronts.has_recurrence:
        assumptions.append("cuDNN's recurrent layers are not emulated, so this may be far too low.")
    return emulator.finish(assumptions)


def _name_state(emulator: Any, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    emulator.inspect(optimizer)
