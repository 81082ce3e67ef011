"""PyTorch's op samples, grown until their buffers matter, as functions of a device."""

import itertools
import math
import warnings

import torch
from torch.testing._internal import common_utils, opinfo
from torch.utils._pytree import tree_leaves, tree_map

# For each entry it would search every imported module for the source of every frame.
common_utils.extract_test_fn = opinfo.core.extract_test_fn = lambda: None
ELEMENTS = 2**22
# At this size they loop or compile for minutes on the host.
_SKIPPED = (
    *("unbind", "split", "chunk", "tensor_split", "unsafe_split"),
    *("nn.functional.bilinear", "nn.functional.linear_cross_entropy", "jiterator", "multinomial"),
    *("ormqr", "polygamma", "special.", "linalg.householder_product", "prod", "masked.prod"),
)


def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    kept = (it for it in op_db if not it.name.startswith(_SKIPPED))
    return {f"{it.name}.{it.variant_test_name}".rstrip("."): it for it in kept}


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def growths(shapes):
    """Ways to map sizes. Equal sizes stay equal, so that most calls stay valid."""
    largest = max(shapes, key=math.prod)
    sizes = [size for size in largest if size > 1]
    room = ELEMENTS / max(math.prod(largest), 1)
    if sizes:
        factor = int(room ** (1 / len(sizes)))
        yield lambda size, factor=factor: size * factor if size > 1 else size
    for chosen in dict.fromkeys(sizes[:1] + sizes[-1:]) if len(set(sizes)) > 1 else ():
        factor = int(room ** (1 / sizes.count(chosen)))
        yield lambda size, a=chosen, factor=factor: size * factor if size == a else size


def step(entry, arguments, grow, is_transposed):
    def run(device):
        def make(it):
            if not is_dense(it):
                return device if isinstance(it, torch.device) or it == "cpu" else it
            shape, order = [*map(grow, it.shape)], [*range(it.dim())][:: -1 if is_transposed else 1]
            made = torch.empty([shape[at] for at in order], dtype=it.dtype, device=device)
            return made.permute(order).requires_grad_(it.requires_grad)

        first, args, kwargs = tree_map(make, arguments, is_leaf=lambda it: type(it) is torch.Size)
        outputs = [it for it in tree_leaves(entry.op(first, *args, **kwargs)) if is_dense(it)]
        if outputs := [it for it in outputs if it.requires_grad]:
            torch.autograd.backward(outputs, [torch.empty_like(it) for it in outputs])

    return run


def steps(entry, dtype, most):
    """A description and a function for each growth and layout of up to `most` samples."""
    if dtype not in entry.supported_dtypes("cuda"):
        return
    needs_grad = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cuda")
    with warnings.catch_warnings(action="ignore"):
        samples = entry.sample_inputs("cpu", dtype, requires_grad=needs_grad)
        samples = list(itertools.islice(samples, 200))
    calls = [(it.input, it.args, it.kwargs) for it in samples]
    calls = [it for it in calls if any(is_dense(x) and x.numel() > 1 for x in tree_leaves(it))]
    for call in calls[:: max(1, math.ceil(len(calls) / most))]:
        shapes = [it.shape for it in tree_leaves(call) if is_dense(it)]
        for grow in growths(shapes):
            shown = tree_map(lambda it, g=grow: [*map(g, it.shape)] if is_dense(it) else it, call)
            for is_transposed in (False, True)[: max(map(len, shapes))]:
                yield f"{dtype} {shown} {is_transposed=}", step(entry, call, grow, is_transposed)
