"""What a profile asks of PyTorch: where a thread is, and who holds each tensor."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn, optim

from lowtide._compat import C
from lowtide._torch import heap_scan

# A plain tensor's device and address.
Locate = Callable[[torch.Tensor], tuple[str, int]]
# A tensor, and its kind, model's number, module and name, each of which may be empty.
Labelled = tuple[Any, str, int | None, str, str]


class Probes:
    """Mirrored by `Probes` in the `lowtide-py` crate."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate
        # The models, modules and names of weights, by their ids, for naming optimizer state.
        self._names: dict[int, tuple[int | None, str, str]] = {}
        self.get_frame = sys._getframe
        self.graph_task = C._current_graph_task_id
        self.next_sequence = C._autograd._get_sequence_nr
        self.set_eval_frame = C._dynamo.eval_frame.set_eval_frame
        self.module_type = nn.Module
        # The code objects of the frames that call a module, backward and an optimizer's step.
        self.module_call = nn.Module._call_impl.__code__
        self.engine_call = torch.autograd.graph._engine_run_backward.__code__
        self.optimizer_call = optim.Optimizer.profile_hook_step(id).__code__
        self.torch_folder = os.path.dirname(torch.__file__) + os.sep
        self.own_folder = os.path.dirname(os.path.dirname(__file__)) + os.sep

    def holdings(
        self, holder: Any, model: int | None
    ) -> tuple[list[tuple[nn.Module, str]], list[tuple[Any, ...]]]:
        """The named modules in `holder`, and the device, address and label of each tensor."""
        modules = []
        with C.DisableTorchFunction():
            if isinstance(holder, nn.Module):
                paths = list(_walk(holder, "", set()))
                modules = [(it, path or type(it).__name__) for it, path in paths]
                labelled = self._of_modules(paths, model)
            elif isinstance(holder, optim.Optimizer):
                labelled = self._of_optimizer(holder)
            else:
                labelled = _of_tensors(holder)
            return modules, [
                (*self._locate(part), *label, part)
                for tensor, *label in labelled
                for part in heap_scan.plain_parts(tensor)
            ]

    def _of_modules(
        self, paths: list[tuple[nn.Module, str]], model: int | None
    ) -> Iterator[Labelled]:
        for module, path in paths:
            label = path or type(module).__name__
            for key, weight in (*module._parameters.items(), *module._buffers.items()):
                name = f"{path}.{key}" if path else key
                if isinstance(weight, nn.Parameter):
                    self._names[id(weight)] = (model, label, name)
                yield from _of_weight(weight, model, label, name)

    def _of_optimizer(self, optimizer: optim.Optimizer) -> Iterator[Labelled]:
        # A wrapper may have neither attribute of its own, and what it wraps is found separately.
        states = vars(optimizer).get("state", {})
        for group in vars(optimizer).get("param_groups", ()):
            for weight in group["params"]:
                model, module, name = self._names.get(id(weight), (None, "", "parameter"))
                yield from _of_weight(weight, model, module, name)
                state = states.get(weight)
                for key, value in state.items() if isinstance(state, dict) else ():
                    for tensor in value if isinstance(value, list) else (value,):
                        yield tensor, "optimizer", model, module, f"{name}.{key}"


def _walk(module: Any, path: str, seen: set[int]) -> Iterator[tuple[nn.Module, str]]:
    """Like `named_modules`, which a subclass may override, and which a half-built one lacks."""
    if hasattr(type(module), "_lowtide_original"):
        module = module._lowtide_original()
    if id(module) not in seen and "_modules" in getattr(module, "__dict__", ()):
        seen.add(id(module))
        yield module, path
        for name, child in list(module._modules.items()):
            yield from _walk(child, f"{path}.{name}" if path else name, seen)


def _of_weight(weight: Any, model: int | None, module: str, name: str) -> Iterator[Labelled]:
    if isinstance(weight, torch.Tensor):
        yield weight, "weights", model, module, name
        if weight.is_leaf:
            yield weight.grad, "gradients", model, module, f"{name}.grad"


def _of_tensors(tensors: Iterable[torch.Tensor]) -> Iterator[Labelled]:
    for tensor in tensors:
        if isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
            yield from _of_weight(tensor, None, "", "parameter")
        elif tensor._base is None:
            yield tensor, "", None, "", ""


def holders() -> list[Any]:
    """Every outermost module and optimizer that Python can reach, then a list of all tensors."""
    modules, optimizers, tensors = heap_scan.reachable(nn.Module, optim.Optimizer, torch.Tensor)
    inner = {id(child) for it in modules for child in dict(vars(it).get("_modules", {})).values()}
    return [*(it for it in modules if id(it) not in inner), *optimizers, tensors]


def has_handler(types: Iterable[Any]) -> bool:
    """Whether a tensor subclass goes first. Its ops on ordinary tensors then reach the mode."""
    return any(it.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for it in types)
