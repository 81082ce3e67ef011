"""Calls a custom Function on copies of its inputs, so that the user's step does not notice."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

from lowtide import _native
from lowtide._compat import C, interrupts
from lowtide._torch import devices, dynamo

_effects = functools.cache(_native.audit.effects)


class Escape(RuntimeError):
    """The Function tried to do something that could not be undone."""


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if C._has_storage(tensor) else id(tensor)


class Fence(_python_dispatch.TorchDispatchMode):
    """Stops ops that communicate or write to the user's tensors, and rewinds generators."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        _python_dispatch.TorchDispatchMode.__init__(self)
        self.undo = undo
        self.own: set[int] = set()
        self.dtypes: set[torch.dtype] = set()
        self.written: set[int] = set()
        self.has_escaped = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Asking for that would import the compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = (parameter.name for parameter in func._schema.arguments)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        communicates, is_import, written_names = _effects(func)
        written = [given.get(name) for name in written_names]
        # A backward that calls `backward` would add to the real weights' gradients.
        written.append(getattr(C._current_autograd_node(), "variable", None))
        is_foreign = any(storage_id(tensor) not in self.own for tensor in tensors_in(written))
        if communicates or is_foreign:
            self.has_escaped = True
            raise Escape
        self.written.update(map(storage_id, tensors_in(written)))
        if (generator := given.get("generator")) is not None:
            self.undo.enter_context(devices.rewinding(generator))
        operands = tensors_in(given)
        for weight in operands:
            if weight.is_leaf and weight.requires_grad and storage_id(weight) not in self.own:
                self.undo.callback(setattr, weight, "grad", weight.grad)
        result = func(*args, **kwargs)
        results = tensors_in(result)
        self.own |= {*map(storage_id, results)} - {*map(storage_id, [] if is_import else operands)}
        self.dtypes.update(it.dtype for it in results if it.is_floating_point() and it.numel() > 1)
        return result


def generators_for(tensors: list[torch.Tensor]) -> list[torch.Generator]:
    places = {torch.device("cpu"), *(it.device for it in tensors)}
    return [known.generator for known in map(devices.find, places) if known]


@interrupts.contextmanager
def isolated(tensors: list[torch.Tensor]) -> Iterator[contextlib.ExitStack]:
    """Hides work on these tensors' devices from modes, hooks and the compiler, and undoes draws."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(dynamo.untraced())
        undo.enter_context(_python_dispatch._disable_current_modes())
        for generator in generators_for(tensors):
            undo.enter_context(devices.rewinding(generator))
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda it: it))
        yield undo


class Probe:
    """One call of a Function. The Rust side chooses the values of the differentiable `inputs`."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.positions = [
            at for at, it in enumerate(args) if torch.is_tensor(it) and it.requires_grad
        ]
        self.inputs = [args[at] for at in self.positions]
        self.switches = repr([it for it in (*args, *kwargs.values()) if type(it) in (bool, str)])
        self._dtypes: set[torch.dtype] = set()

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        with self._isolated(inputs):
            return [output.detach() for output in self._apply(inputs)]

    def backward(self, inputs: list[Any], gradients: list[Any]) -> list[torch.Tensor]:
        with self._isolated(inputs + gradients):
            found = torch.autograd.grad(
                self._apply(inputs), inputs, gradients, materialize_grads=True
            )
            return [gradient.resolve_conj() for gradient in found]

    def take_precision(self) -> torch.dtype:
        dtypes, self._dtypes = self._dtypes, set()
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)

    def _apply(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        wider = {old.dtype: new.dtype for old, new in zip(self.inputs, inputs, strict=True)}

        def copy(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.detach().to(wider.get(value.dtype, value.dtype), copy=True)
            return type(value)(map(copy, value)) if type(value) in (list, tuple) else value

        # The clone is not a leaf, so the Function may change it in place.
        chosen = {
            at: it.requires_grad_().clone() for at, it in zip(self.positions, inputs, strict=True)
        }
        args = [chosen[at] if at in chosen else copy(it) for at, it in enumerate(self.args)]
        result = self.function.apply(*args, **{name: copy(it) for name, it in self.kwargs.items()})
        outputs = result if isinstance(result, tuple) else (result,)
        return [it for it in outputs if isinstance(it, torch.Tensor) and it.requires_grad]

    @interrupts.contextmanager
    def _isolated(self, own: list[torch.Tensor]) -> Iterator[None]:
        with isolated(self.inputs[:1]) as undo:
            _keep_python_state(undo, [*self.args, *self.kwargs.values()])
            undo.enter_context(C._DisableAutocast())
            undo.enter_context(torch.enable_grad())
            fence = undo.enter_context(Fence(undo))
            fence.own.update(map(storage_id, own))
            yield
            if fence.has_escaped:
                raise Escape
            self._dtypes |= fence.dtypes


def _keep_python_state(undo: contextlib.ExitStack, args: list[Any]) -> None:
    """Rewinds the host's generators, and the attributes and items of the arguments."""
    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy.random"):
        undo.callback(numpy.set_state, numpy.get_state(legacy=False))
    for arg in args:
        modules = list(arg.modules()) if isinstance(arg, torch.nn.Module) else []
        owned: list[Any] = [it for module in modules for it in (vars(module), module._buffers)]
        for state in owned or [arg if type(arg) is dict else getattr(arg, "__dict__", None)]:
            if type(state) is dict:
                undo.callback(_reset, state, dict(state))


def _reset(state: dict[Any, Any], before: dict[Any, Any]) -> None:
    state.update(before)
    for key in state.keys() - before.keys():
        del state[key]
