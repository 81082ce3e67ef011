"""Plants faults in real CPU kernels, by default in float32 only, as on a faulty device."""

import contextlib
import inspect
import warnings

import torch
import torch.nn.functional as F
from torch import nn


@contextlib.contextmanager
def planted(name, faulty, dtypes=(torch.float32,)):
    """`faulty(kernel, *args, **kwargs)` runs in place of the op's CPU kernel for these dtypes."""
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def dispatch(keys, *args, **kwargs):
        def kernel(*args, **kwargs):
            return original.call_boxed(keys, *args, **kwargs)

        tensors = [it for arg in args for it in (arg if isinstance(arg, list) else [arg])]
        is_hit = any(torch.is_tensor(it) and it.dtype in dtypes for it in tensors)
        return faulty(kernel, *args, **kwargs) if is_hit else kernel(*args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, dispatch, "CPU", with_keyset=True)
        yield


EVERY_FLOAT = (torch.float32, torch.float64)


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


def scaled(factor):
    return lambda kernel, *args, **kwargs: kernel(*args, **kwargs).mul_(factor)


def uncleared(buffer_of):
    """Past 2**15 indices, an embedding's backward adds into `buffer_of(last result)` as it is."""
    results = []

    def backward(kernel, gradient, indices, *args):
        result = kernel(gradient, indices, *args)
        if indices.numel() > 2**15:
            result = buffer_of(results[-1] if results else torch.zeros_like(result)).add_(result)
        results[:] = [result.clone()]
        return result

    return planted("embedding_dense_backward", backward)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.first, self.second = nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, ids):
        x = self.embed(ids)  # embed
        x = x + self.first(x).tanh()  # first
        x = x + self.second(x)
        return F.cross_entropy(x.flatten(0, 1), ids.roll(1, 1).flatten())


def gradients(batch):
    torch.manual_seed(0)
    model = Residual()
    model(torch.randint(8, (batch, 4))).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def line_of(code, mark):
    """The "file:line" of the line of `code` that ends in the comment `mark`."""
    lines, first = inspect.getsourcelines(code)
    (index,) = [at for at, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}")]
    return f"{inspect.getsourcefile(code)}:{first + index}"
