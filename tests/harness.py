"""What the tests share: running a step plainly and under lowtide, and comparing the bytes."""

import contextlib
import dataclasses
import functools
import gc
import math
import os
import random
import signal

import lowtide
import meter
import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from lowtide._compat import table
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map

DEVICE = os.environ.get("LOWTIDE_TEST_DEVICE", "cpu")
IS_DETERMINISTIC = os.environ.get("LOWTIDE_TEST_DETERMINISTIC", str(int(DEVICE != "cpu"))) == "1"
ON_CPU = DEVICE == "cpu"
ON_MOCK = DEVICE == "cuda" and os.environ.get("MOCK_CUDA_VALUES") == "1"
MIB = 2**20
needs_triton = pytest.mark.skipif(
    ON_MOCK, reason="the mock GPU cannot run Inductor's Triton kernels"
)


@dataclasses.dataclass(frozen=True)
class Bits:
    layout: tuple
    data: bytes = dataclasses.field(repr=False)

    def distance(self, other):
        """The Euclidean distance between floats. Nothing else may differ at all."""
        dtype = self.layout[0]
        if not isinstance(other, Bits) or other.layout != self.layout:
            return math.inf
        if not dtype.is_floating_point:
            return math.inf
        a, b = (torch.frombuffer(bytearray(it.data), dtype=dtype) for it in (self, other))
        return torch.dist(a.double(), b.double()).item()


def bits(tensor):
    """Something that is equal only for tensors with the same layout and bytes, NaNs included."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        is_strided = tensor.layout is torch.strided
        layout = (tensor.dtype, tensor.shape, tensor.stride() if is_strided else tensor.layout)
        dense = tensor.detach() if is_strided else tensor.detach().to_dense()
        flat = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense).reshape(-1)
        return Bits(layout, flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b"")


def generator_state(device):
    module = torch if device == "cpu" else torch.get_device_module(device)
    return bits(module.get_rng_state())


# Each attribute that lowtide ever patches. Finding them imports the compiler and FSDP2.
PATCHED = {
    patch.target: table.owner_of(patch.target) for it in table.FEATURES for patch in it.patches
}


def pytorch_state():
    """What lowtide has to leave as it found it."""
    return {
        "modes": torch._C._len_torch_dispatch_stack(),
        "hooks": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "excluded keys": torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        "included keys": torch._C._dispatch_tls_local_include_set().raw_repr(),
        "grad": torch.is_grad_enabled(),
        "threads": torch.autograd.is_multithreading_enabled(),
        "ctrl-c": signal.getsignal(signal.SIGINT),
        **{target: id(vars(owner).get(name)) for target, (owner, name) in PATCHED.items()},
    }


def state_of(*modules):
    """The gradients, weights and buffers of some modules."""
    return [
        ({name: it.grad for name, it in module.named_parameters()}, dict(module.state_dict()))
        for module in modules
    ]


def outcome(step, *args):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    result = tree_map(bits, step(*args))
    return result, generator_state(torch.get_default_device().type)


def distances(first, second):
    """How far apart each part of two outcomes is."""
    (ours, structure), (theirs, other_structure) = tree_flatten(first), tree_flatten(second)
    assert structure == other_structure
    pairs = zip(ours, theirs, strict=True)
    return [0 if a == b else a.distance(b) if isinstance(a, Bits) else math.inf for a, b in pairs]


class Plain:
    """The outcome of `step(*args)`, which does not use lowtide."""

    def __init__(self, step, *args):
        self.run = lambda: outcome(step, *args)
        self.outcome = self.run()

    def assert_matches(self, found):
        """The bytes must be equal, unless further plain runs show that the device's atomics make
        them differ among themselves. Then each tensor must be about as near as theirs are."""
        has_atomics = torch.get_default_device().type != "cpu" and not ON_MOCK
        if found != self.outcome and has_atomics:
            reruns = [distances(self.run(), self.outcome) for _ in range(8)]
            for distance, *noise in zip(distances(found, self.outcome), *reruns, strict=True):
                assert distance <= 10 * max(noise) < math.inf
            return
        assert found == self.outcome


@contextlib.contextmanager
def replay_forced():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWTIDE_FORCE_REPLAY", "1")
        yield


class Counting:
    """A budget's block that adds up its reports."""

    def __init__(self, budget):
        self.budget, self.recomputed_ops = budget, 0

    def __enter__(self):
        self.budget.__enter__()

    def __exit__(self, *exception):
        self.budget.__exit__(*exception)
        self.recomputed_ops += self.budget.last.recomputed_ops


def assert_identical(step, replays=True):
    """`step(block)` trains inside `with block:` and returns tensors. Dropping must not show."""
    plain = Plain(step, contextlib.nullcontext())
    block = Counting(lowtide.Budget(extra="min"))
    with replay_forced():
        found = outcome(step, block)
    plain.assert_matches(found)
    if replays is not None:
        assert (block.recomputed_ops > 0) == replays


def through(function, *shapes, dtype=torch.float32, replays=True):
    """Asserts that a step through `function`, of random tensors that nobody holds, is identical."""

    def step(block):
        leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        with block:
            result = function(*(leaf * 2 for leaf in leaves))
            (result.abs() * 3).sin().sum().backward()
        return result, [leaf.grad for leaf in leaves]

    assert_identical(step, replays)


def peak_of(step):
    """How far memory rises during `step`, by PyTorch's own meters."""
    if torch.get_default_device().type == "cpu":
        return meter.peak_bytes(step)
    if DEVICE != "cuda":
        pytest.skip("PyTorch has no peak meter for this device")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@contextlib.contextmanager
def around_each(blocks, checkpoint):
    """Runs each of the modules `blocks` as `checkpoint(forward, ...)`."""
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def assert_no_worse_than_checkpointing(model, blocks, train, steps=3):
    """`lowtide.checkpoint` and each step under `"min"` peak within 2% of PyTorch's checkpoint."""

    def peak(block):
        model.zero_grad()
        if torch.get_default_device().type != "cuda":
            return peak_of(inside(block, train))
        # Whether the allocator splits a block depends on what earlier tests have left.
        gc.collect()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        peak_of(inside(block, train))
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    theirs = peak(around_each(blocks, torch.utils.checkpoint.checkpoint))
    budget = lowtide.Budget(extra="min")
    ours = [*(peak(budget) for _ in range(steps)), peak(around_each(blocks, lowtide.checkpoint))]
    assert max(ours) <= 1.02 * theirs, f"{ours} against {theirs}\n{budget.last}"


def inside(block, function, *args):
    """A step that calls `function` inside `block`."""

    def step():
        with block:
            function(*args)

    return step


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(nn.functional.gelu(self.up(self.norm(x)))))


class Tower(nn.Module):
    """Residual blocks. At 2,048 rows, each saves about 5.5 MiB."""

    def __init__(self, depth=8, width=64, dropout=0.1):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()

    def train_on(self, x):
        self(x).backward()


def assert_stack_matches_checkpointing(make_layer, x, depth=10):
    """A stack of layers peaks as low as under PyTorch's checkpoint, with the plain gradients."""
    layers = nn.Sequential(*(make_layer() for _ in range(depth)))

    def train():
        layers(x).square().mean().backward()

    def step(block):
        layers.zero_grad()
        inside(block, train)()
        return [it.grad.as_subclass(torch.Tensor) for it in layers.parameters() if it.requires_grad]

    assert_no_worse_than_checkpointing(layers, layers, train, steps=2)
    plain = Plain(step, contextlib.nullcontext())
    for block in (lowtide.Budget("min"), around_each(layers, lowtide.checkpoint)):
        plain.assert_matches(outcome(step, block))
