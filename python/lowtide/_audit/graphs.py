"""Runs a captured graph, or its beginning, eagerly or compiled, on copies of its inputs."""

import contextlib
import operator
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.fx

from lowtide._audit import probe, tools
from lowtide._compat import C

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


@dataclass
class Run:
    """Mirrored by `Run` in the `lowtide-audit` crate."""

    results: list[torch.Tensor]
    differentiable: list[int]
    gradients: list[torch.Tensor]
    precision: torch.dtype
    draws: bool


def _is_inexact(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def copy_of(module: Any) -> Any:
    graph = torch.fx.Graph()
    copies: dict[Any, Any] = {}
    _copy_nodes(module.graph.nodes, graph, copies)
    return torch.fx.GraphModule(module, graph)


def _copy_nodes(nodes: Iterable[Any], graph: torch.fx.Graph, copies: dict[Any, Any]) -> None:
    """Leaves out the fake tensors and symbols of the first compilation."""
    for node in nodes:
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
        kept = node.meta.keys() & {"stack_trace", "nn_module_stack"}
        copies[node].meta = {key: node.meta[key] for key in kept}


class _Witness(probe.Fence):
    """Also stops custom ops, which may do anything, and lists the ops that compute."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        super().__init__(undo)
        self.ops: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prim", "prims", "profiler"):
            raise probe.Escape
        if not func.is_view and func.overloadpacket is not torch.ops.aten.empty:
            self.ops.append(str(func))
        return super().__torch_dispatch__(func, types, args, kwargs)


def _settings(module: Any) -> list[Any]:
    """The calls that depend on no input. Dynamo flattens a `with` block into such calls."""
    found: dict[Any, None] = {}
    for node in module.graph.nodes:
        if node.op == "call_function" and all(it in found for it in node.all_input_nodes):
            found[node] = None
    return list(found)


class _Eager(torch.fx.Interpreter):
    """If a node fails, still ends the graph's `with` blocks, whose settings would outlive it."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        inner = (it for it in module.modules() if isinstance(it, torch.fx.GraphModule))
        # An inner graph, such as a checkpoint's, is run by PyTorch and would be left halfway.
        for node in (node for it in inner if it is not module for node in _settings(it)):
            if not node.users and node.target is not C._set_grad_enabled:
                raise probe.Escape

    def run_node(self, node: Any) -> Any:
        try:
            return super().run_node(node)
        except BaseException:
            for later in (it for it in _settings(self.module) if it > node):
                with contextlib.suppress(Exception):
                    self.env[later] = super().run_node(later)
            raise


class _Survey(_Eager):
    """Notes what each node makes, and which ops it dispatches."""

    def __init__(self, module: Any, witness: _Witness) -> None:
        super().__init__(module)
        self.witness = witness
        self.numbers: dict[Any, Any] = {}
        self.tensors: set[Any] = set()
        self.ops: dict[Any, list[str]] = {}

    def run_node(self, node: Any) -> Any:
        self.witness.ops = []
        value = super().run_node(node)
        if isinstance(value, int | float):
            self.numbers[node] = value
        elif isinstance(value, torch.Tensor):
            self.tensors.add(node)
        if node.op.startswith("call") and (self.witness.ops or node in self.tensors):
            self.ops[node] = self.witness.ops if node not in self.numbers else []
        return value


class Graph:
    """One call of a compiled graph. The Rust side chooses the values of its inexact `inputs`."""

    def __init__(self, module: Any, compiled: Any, args: tuple[Any, ...], backend: Any) -> None:
        self.identity = abs(hash((id(module), module.code)))
        self.inputs = [it for it in args if _is_inexact(it)]
        self._whole, self._args, self._backend = module, args, backend
        self._module: Any = module
        self._compiled: Callable[..., Any] | None = compiled
        # The indices of the inputs that the eager run wrote to.
        self._written: list[int] = []

    def run(self, is_compiled: bool, inputs: list[Any], gradients: list[Any]) -> Run:
        generators = probe.generators_for(probe.tensors_in(self._args))
        with probe.isolated(probe.tensors_in(self._args)) as undo:
            args = self._arguments(inputs, undo)
            copies = [it for it in args if _is_inexact(it)]
            if self._module is not self._whole:
                args = probe.tensors_in(args)
            witness = _Witness(undo)
            witness.own.update(map(probe.storage_id, probe.tensors_in(args)))
            if is_compiled and self._compiled is None:
                self._compiled = self._backend(copy_of(self._module), args)
            before = [it.get_state() for it in generators]
            run: Any = self._compiled if is_compiled else _Eager(self._module).run
            with contextlib.nullcontext() if is_compiled else witness:
                outputs = run(*args)
            draws = not all(map(torch.equal, before, (it.get_state() for it in generators)))
            if not is_compiled:
                self._note_writes(args, witness)
            results = [*filter(_is_inexact, probe.tensors_in(outputs))]
            results += [copies[at] for at in self._written]
            tracked = [at for at, it in enumerate(results) if it.grad_fn is not None]
            found: Any = []
            if gradients:
                with C._DisableAutocast(), contextlib.nullcontext() if is_compiled else witness:
                    found = _backward([results[at] for at in tracked], inputs, gradients)
            plain = [it.detach().resolve_conj() for it in results]
            return Run(plain, tracked, found, self._precision(witness), draws)

    def _arguments(self, inputs: list[Any], undo: contextlib.ExitStack) -> list[Any]:
        # Autocast would hold on to its casts of the copies, and a graph may fail inside its block.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        undo.callback(C._set_grad_enabled, torch.is_grad_enabled())
        keys = (C._dispatch_tls_local_include_set(), C._dispatch_tls_local_exclude_set())
        undo.enter_context(C._ForceDispatchKeyGuard(*keys))
        chosen = iter(inputs)

        def copy(arg: Any) -> Any:
            if _is_inexact(arg):
                leaf = next(chosen).requires_grad_(arg.requires_grad)
                # The graph may write to what is not a leaf.
                clone = leaf if arg.is_leaf else leaf.clone()
                return clone if clone.stride() == leaf.stride() else leaf
            if isinstance(arg, torch.Tensor):
                layout = (arg.storage_offset(), arg.shape, arg.stride())
                return arg.new_empty(0).set_(arg.untyped_storage().clone(), *layout)
            return arg

        return [copy(it) for it in self._args]

    def _note_writes(self, args: list[Any], witness: _Witness) -> None:
        def written(copies: Iterable[torch.Tensor]) -> list[int]:
            return [at for at, it in enumerate(copies) if probe.storage_id(it) in witness.written]

        self._written = written(filter(_is_inexact, args))
        storages = [probe.storage_id(it) for it in probe.tensors_in(self._args)]
        # The copies do not share memory as the inputs do.
        is_shared = any(storages.count(storages[at]) > 1 for at in written(probe.tensors_in(args)))
        if witness.has_escaped or is_shared:
            raise probe.Escape

    def _precision(self, witness: _Witness) -> torch.dtype:
        dtypes = witness.dtypes | {it.dtype for it in self.inputs}
        kinds = {"convolution" in op for op in witness.ops if re.search("mm|convolution", op)}
        places = {str(it.device) for it in self.inputs}
        if any(tools.has_reduced_precision(it, kind) for it in places for kind in kinds):
            dtypes.add(torch.bfloat16)
        return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)

    def count_ops(self) -> int:
        if not callable(self._backend):
            return 0
        with probe.isolated(probe.tensors_in(self._args)) as undo:
            args = self._arguments([it.detach().clone() for it in self.inputs], undo)
            witness = undo.enter_context(_Witness(undo))
            witness.own.update(map(probe.storage_id, probe.tensors_in(args)))
            self._survey = _Survey(self._whole, witness)
            self._survey.run(*args)
        return len(self._survey.ops)

    def cut(self, ops: int) -> None:
        """It then returns whatever the rest would have read. Sizes become constants."""
        survey, nodes = self._survey, list(self._whole.graph.nodes)
        head = set(nodes[: nodes.index(list(survey.ops)[ops - 1]) + 1])
        for node in nodes[:-1]:
            is_part = node.target is operator.getitem and node.args[0] not in survey.tensors
            # Such as the end of an autocast block.
            is_setting = node not in survey.ops and survey.tensors.isdisjoint(node.all_input_nodes)
            if (is_part or is_setting) and head.issuperset(node.all_input_nodes):
                head.add(node)
        graph, copies = torch.fx.Graph(), dict(survey.numbers)
        kept = [it for it in nodes if it in head and it not in survey.numbers]
        _copy_nodes(kept, graph, copies)
        live = [it for it in kept if it in survey.tensors and not head.issuperset(it.users)]
        graph.output(tuple(copies[it] for it in live if it in survey.ops))
        self._module, self._compiled = torch.fx.GraphModule(self._whole, graph), None

    def place(self, index: int) -> tuple[str, str, str | None]:
        node, ops = list(self._survey.ops.items())[index]
        name = ops[0] if len(set(ops)) == 1 else getattr(node.target, "__name__", str(node.target))
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        lines = [f"{file}:{line}" for file, line in frames if not file.startswith(_TORCH)]
        module = None
        for path, kind in node.meta.get("nn_module_stack", {}).values():
            parts = re.findall(r"\w+", path)[2:]
            path = ".".join(it for it in parts if it != "_modules")
            module = f"{path} ({kind.__name__})" if path else kind.__name__
        return name, lines[-1] if lines else "", module


def _backward(outputs: list[Any], inputs: list[Any], gradients: list[Any]) -> list[torch.Tensor]:
    leaves = [it for it in inputs if it.requires_grad]
    found = torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True)
    return [it.to_dense().resolve_conj() for it in found]
