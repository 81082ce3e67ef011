"""Runs PyTorch's OpInfo and ModuleInfo samples plainly and with replay forced, and compares bytes.

Compared: outputs with their strides, gradients, the final value of every input and buffer, and the
generator. Differentiable inputs are not leaves, and nothing holds them or the outputs when backward
starts, so the tape has to replay. Samples that fail plainly, or differ between two plain runs, are
left out, and only a small share may fail. `make sweep` runs all of it; the suite, a seeded part.
"""

import argparse
import collections
import contextlib
import copy
import functools
import itertools
import os
import sys
import warnings

import lowtide
import torch
from harness import ON_MOCK, bits, generator_state
from lowtide._torch import pool
from torch.autograd import forward_ad
from torch.testing._internal import common_utils, opinfo
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = ["float32", "float64", "bfloat16", "float16", "complex64", "complex128", "complex32"]
TABLES = ["ops", "inplace", "modules"]
# What surrounds the op. Several can be joined with `+`.
AROUND_THE_OP = {
    "grad": lambda device: contextlib.nullcontext(),
    "no_grad": lambda device: torch.no_grad(),
    "inference_mode": lambda device: torch.inference_mode(),
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "forward_ad": lambda device: forward_ad.dual_level(),
}
# For each entry it would search every imported module for the source of every frame.
common_utils.extract_test_fn = opinfo.core.extract_test_fn = lambda: None


def strided(tensor):
    """The same values, with gaps between them and their dimensions in reverse order."""
    reverse = tuple(reversed(range(tensor.dim())))
    return torch.stack([tensor.permute(reverse)] * 2, -1)[..., 1].permute(reverse)


def broadcast(tensor):
    """The first row, standing for all of them."""
    return tensor[:1].expand(tensor.shape) if tensor.dim() and len(tensor) else tensor


# What is done to its floating-point inputs. These are joined in the same way.
TO_THE_INPUTS = {"strided": strided, "broadcast": broadcast}
COMBINATIONS = [
    *("no_grad", "inference_mode", "autocast", "forward_ad", "strided", "broadcast"),
    *("autocast+no_grad", "autocast+inference_mode", "autocast+forward_ad", "no_grad+forward_ad"),
    *("autocast+broadcast", "inference_mode+broadcast", "forward_ad+broadcast"),
    *("no_grad+strided", "autocast+inference_mode+strided", "autocast+forward_ad+strided"),
]


def call(function, positional, keywords, around, device):
    """The tensors that `function` returns and, under forward-mode AD, their tangents."""

    def dual(tensor):
        if not (isinstance(tensor, torch.Tensor) and tensor.requires_grad):
            return tensor
        return forward_ad.make_dual(tensor, random_tangent(tensor))

    names = around.split("+")
    with contextlib.ExitStack() as stack:
        for name in names:
            if name in TO_THE_INPUTS:
                change = functools.partial(if_dense_float, TO_THE_INPUTS[name])
                positional, keywords = tree_map(change, (positional, keywords), is_leaf=is_size)
        for name in names:
            if name not in TO_THE_INPUTS:
                stack.enter_context(AROUND_THE_OP[name](device))
        if "forward_ad" in names:
            positional, keywords = tree_map(dual, (positional, keywords), is_leaf=is_size)
        results = tree_leaves(function(*positional, **keywords))
        outputs = [result for result in results if isinstance(result, torch.Tensor)]
        if "forward_ad" in names:
            pairs = map(forward_ad.unpack_dual, outputs)
            outputs = [part for pair in pairs for part in pair if part is not None]
    # Autograd cannot save what inference mode has made.
    return [it.clone() if it.is_inference() else it for it in outputs]


def random_tangent(tensor):
    if tensor.layout is not torch.strided or 0 not in tensor.stride():
        return torch.rand_like(tensor)
    # PyTorch copies a tangent of another layout into this one, which fails if elements overlap.
    storage = torch.rand_like(tensor.new_empty(0).set_(tensor.untyped_storage()))
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def if_dense_float(change, value):
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return (
        change(value) if is_dense and (value.is_floating_point() or value.is_complex()) else value
    )


def is_size(value):
    return isinstance(value, torch.Size)


def step(block, build, args, around, device):
    """One forward and backward, on private copies of `args`."""
    torch.manual_seed(0)
    function, leaves, state = build()
    copies = {}
    for tensor in tree_leaves(args):
        if isinstance(tensor, torch.Tensor) and id(tensor) not in copies:
            if tensor.layout is torch.strided:  # All of the storage, so that strides survive.
                base = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
            else:
                base = tensor.detach().clone()
            copies[id(tensor)] = base.requires_grad_(tensor.requires_grad)
            (leaves if tensor.requires_grad else state).append(base)

    def feed(tensor):
        if not isinstance(tensor, torch.Tensor):
            return tensor
        fed = copies[id(tensor)].clone() if tensor.requires_grad else copies[id(tensor)]
        if tensor.layout is torch.strided:
            fed = fed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        fed = fed.conj() if tensor.is_conj() else fed
        return fed._neg_view() if tensor.is_neg() else fed

    def forward():
        loss = anchor.sum()
        positional, keywords = tree_map(feed, args, is_leaf=is_size)
        outputs = call(function, positional, keywords, around, device)
        for output in outputs:
            output = output if output.layout is torch.strided else output.to_dense()
            output = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
            if output.is_floating_point():  # This saves the output, so the op is replayed too.
                noise = torch.rand(output.shape, device=output.device)
                loss = loss + (output * anchor).sin().mul(noise).sum()
        return loss, [bits(output) for output in outputs]

    anchor = torch.ones((), requires_grad=True, device=device)
    with block:
        loss, outputs = forward()
        loss.backward()
    return {
        "outputs": outputs,
        "gradients": [bits(leaf.grad) for leaf in [*leaves, anchor]],
        "state": [bits(tensor) for tensor in state],
        "generator": generator_state(device),
    }


def spread(samples, count):
    samples = list(itertools.islice(samples, 200))
    if len(samples) <= count:
        return samples
    return [samples[index * (len(samples) - 1) // (count - 1)] for index in range(count)]


def module_cases(dtype, count, wanted, device):
    for info, training in itertools.product(module_db, (True, False)):
        name = f"{info.name}[{'train' if training else 'eval'}]"
        if dtype not in info.dtypes or not wanted(name):
            continue
        torch.manual_seed(0)
        options = {"device": device, "dtype": dtype, "requires_grad": True, "training": training}
        for sample in spread(info.module_inputs_func(info, **options), count):

            def build(info=info, given=sample.constructor_input, training=training):
                module = info.module_cls(*copy.deepcopy(given.args), **copy.deepcopy(given.kwargs))
                module.to(device, dtype).train(training)
                return module, list(module.parameters()), list(module.buffers())

            if sample.forward_input is not None:
                yield name, build, (sample.forward_input.args, sample.forward_input.kwargs)


def op_cases(in_place, dtype, count, wanted, device):
    for info in op_db:
        function = info.inplace_variant if in_place else info.op
        supported = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        # The mock GPU has no sparse kernels, with which these make their samples.
        is_possible = not (ON_MOCK and info.full_name.startswith("sparse."))
        if not (function and supported and is_possible and wanted(info.full_name)):
            continue
        torch.manual_seed(0)
        for sample in spread(info.sample_inputs(device, dtype, requires_grad=True), count):
            if not (in_place and sample.broadcasts_input):
                args = ((sample.input, *sample.args), sample.kwargs)
                yield info.full_name, lambda function=function: (function, [], []), args


def sweep(table, dtype, around="grad", count=5, wanted=lambda name: True, device="cpu"):
    """Returns counts, and for each entry what differed. `LOWTIDE_FORCE_REPLAY` must be set."""
    options = (getattr(torch, dtype), count, wanted, device)
    cases = module_cases(*options) if table == "modules" else op_cases(table == "inplace", *options)
    counts, failures = collections.Counter(), collections.defaultdict(set)
    for name, build, args in cases:
        try:
            plain = step(contextlib.nullcontext(), build, args, around, device)
            # A kernel that leaves its result unwritten could agree with itself by luck.
            with pool.poisoned(b"\xff"):
                again = step(contextlib.nullcontext(), build, args, around, device)
        except Exception:
            counts["fail plainly"] += 1
            continue
        if plain != again:
            counts["unstable plainly"] += 1
            continue
        counts["samples"] += 1
        budget = lowtide.Budget(extra="min", device=device)
        try:
            found = step(budget, build, args, around, device)
        except Exception as error:
            failures[name].add(f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")
            continue
        counts["replayed ops"] += budget.last.recomputed_ops
        if differences := [part for part in plain if plain[part] != found[part]]:
            failures[name].add("+".join(differences))
    return dict(counts), dict(failures)


def share_failing_plainly(counts):
    return counts["fail plainly"] / max(1, counts["fail plainly"] + counts["samples"])


def most_failing_plainly(around):
    """Many ops have no forward derivative, and none may write to a broadcast input."""
    return 0.08 + 0.06 * ("forward_ad" in around) + 0.06 * ("broadcast" in around)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--tables", nargs="+", default=TABLES, choices=TABLES)
    parser.add_argument(
        "--around",
        nargs="+",
        default=["grad"],
        help=f"{[*AROUND_THE_OP, *TO_THE_INPUTS]}, a+b, or all",
    )
    parser.add_argument("--only", default="", help="entries whose names contain this")
    parser.add_argument("--count", type=int, default=5, help="samples for each entry")
    args = parser.parse_args()
    os.environ["LOWTIDE_FORCE_REPLAY"] = "1"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    failed = False
    arounds = COMBINATIONS if args.around == ["all"] else args.around
    is_whole = not args.only and args.tables == TABLES
    for around, dtype in itertools.product(arounds, args.dtypes):
        total = collections.Counter()
        for table in args.tables:
            counts, failures = sweep(
                table, dtype, around, args.count, lambda name: args.only in name, args.device
            )
            print(f"{table} {dtype} {around}: {counts}; {len(failures)} entries differ", flush=True)
            for name, differences in failures.items():
                print(f"    {name}: {'; '.join(differences)}", flush=True)
            failed |= bool(failures)
            total.update(counts)
        if is_whole and (share := share_failing_plainly(total)) > most_failing_plainly(around):
            print(f"{dtype} {around}: {share:.0%} of the samples fail plainly", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
