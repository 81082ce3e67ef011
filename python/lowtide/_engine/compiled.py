"""Makes each graph that Inductor has compiled one op on the tape."""

from collections.abc import Callable
from typing import Any

import torch

from lowtide import _native
from lowtide._compat import fallback, interrupts, table
from lowtide._torch import describe, dynamo, modes


class Region:
    """A compiled graph, in the place of an operator.

    Operators are remembered for ever, so it does not hold the graph. That is each call's last
    argument, and lives for as long as the call can be replayed.
    """

    def __init__(self, graph: Any, call: Callable[[Any, list[Any]], Any], arity: int) -> None:
        self._call = call
        wants_cuda_graph = graph.fx_kwargs.get("cudagraphs") and graph.cudagraph_info is not None
        self.is_cuda_graph = bool(wants_cuda_graph) and not graph.disabled_cudagraphs_reason
        self.obstacle = _native.compiled_obstacle(
            graph.inductor_post_grad_graph_str,
            graph.source_code,
            list(graph.device_types),
            list(describe.TRUSTED_OPS),
            torch.version.hip is not None,
            # Dynamo compiles a graph again when this changes.
            torch.are_deterministic_algorithms_enabled(),
        )
        convolves = "convolution" in graph.inductor_post_grad_graph_str
        self.description = describe.OpDescription(
            full_name="a compiled region",
            run=self._run,
            namespace="compiled",
            name=graph.cache_key,
            arguments=[("", index in graph.mutated_input_idxs, False) for index in range(arity)],
            # Seeds are drawn inside.
            tags=["nondeterministic_seeded", *["convolves"] * convolves],
            trusted=self.obstacle is None and not self.is_cuda_graph,
        )

    def _run(self, *arguments: Any) -> Any:
        *inputs, graph = arguments
        with dynamo.untraced():
            results = self._call(graph, inputs)
        # CUDA graphs reuse memory by watching its references, so the tape must not take any.
        return iter(results) if self.is_cuda_graph else results


# By the address of a living graph. `None` for one that is not understood.
_regions: dict[int, Region | None] = {}


@interrupts.uninterrupted
def _meet(graph: Any, call: Callable[[Any, Any], Any], arity: int) -> None:
    _regions[id(graph)] = None
    with fallback.optional(table.COMPILE):
        interrupts.finalize(graph, _regions.pop, id(graph), None)
        _regions[id(graph)] = Region(graph, call, arity)


def as_one_op(call: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps `CompiledFxGraph.__call__`."""

    def __call__(graph: Any, inputs: Any) -> Any:
        if (recorder := modes.active()) is None:
            return call(graph, inputs)
        if id(graph) not in _regions:
            _meet(graph, call, len(inputs))
        if (region := _regions[id(graph)]) is None:
            return call(graph, inputs)
        if region.is_cuda_graph or region.obstacle:
            recorder.note_kept(None if region.is_cuda_graph else region.obstacle)
        arguments = (*inputs, graph)
        if isinstance(inputs, list):
            inputs.clear()  # The caller expects its list to be emptied.
        with modes.suspended(recorder):
            results = recorder.__torch_dispatch__(region, (), arguments)
        return list(results) if region.is_cuda_graph else results

    return __call__
