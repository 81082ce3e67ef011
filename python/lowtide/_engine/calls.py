"""What tells a training step's module calls from others."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree

from lowtide._compat import C
from lowtide._torch import modes


def is_ordinary() -> bool:
    """Whether this is the user's own run: not a backward, a trace or a `torch.func` transform."""
    return not (
        C._current_graph_task_id() != -1
        or torch.is_inference_mode_enabled()
        or not C._autograd._saved_tensors_hooks_is_enabled()
        or C._are_functorch_transforms_active()
        or C._is_tracing()
        or modes.is_tracing()
    )


def may_need_gradients(module: torch.nn.Module, arguments: Any) -> bool:
    tensors = (it for it in _pytree.tree_leaves(arguments) if isinstance(it, torch.Tensor))
    with C.DisableTorchFunction():
        return any(it.requires_grad for it in itertools.chain(module.parameters(), tensors))


def hidden_by_compiler(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The modules whose calls cannot be seen, because `module` runs them compiled."""
    if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
        yield from module.modules()
