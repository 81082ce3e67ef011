"""Runs one built-in op under autograd, on copies of its operands."""

from typing import Any, Self

import torch
from torch.utils import _pytree

from lowtide._compat import C


class Tracked:
    """Call it with the op's arguments, and then ask one question, on a thread with no modes.

    `inputs` and `written` are among those arguments. `weights` has a gradient or `None` for each
    output: first those that the op returns, and then those that it writes to.
    """

    def __init__(self, op: Any, inputs: list[Any], written: list[Any], weights: list[Any]) -> None:
        self.op, self.inputs, self.written, self.weights = op, inputs, written, weights

    def __call__(self, /, *args: Any, **kwargs: Any) -> Self:
        self.args, self.kwargs = args, kwargs
        return self

    def differentiable(self) -> list[bool]:
        return [torch.is_tensor(it) and it.requires_grad for it in self._outputs()]

    def gradients(self) -> list[torch.Tensor]:
        pairs = [it for it in zip(self._outputs(), self.weights, strict=True) if it[1] is not None]
        outputs, weights = zip(*pairs, strict=True)
        # `torch.autograd.grad` would tell budgets and profiles of a backward.
        found = C._ImperativeEngine().run_backward(
            outputs, weights, False, False, tuple(self.inputs), True, accumulate_grad=False
        )
        return [
            torch.zeros_like(leaf) if it is None else it.to_dense().resolve_conj().resolve_neg()
            for it, leaf in zip(found, self.inputs, strict=True)
        ]

    def _outputs(self) -> list[Any]:
        # A clone is not a leaf, so the op may write to it.
        clones = {id(it): it.requires_grad_().clone() for it in self.inputs}
        args, kwargs, written = _pytree.tree_map(
            lambda it: clones.get(id(it), it), (self.args, self.kwargs, self.written)
        )
        results = _pytree.tree_leaves(self.op(*args, **kwargs))
        return [None if id(it) in map(id, written) else it for it in results] + list(written)
