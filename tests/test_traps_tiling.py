"""A deferred tensor reads as the real one would, by any route and at any time."""

import contextlib
import copy
import ctypes
import io
import pickle
import threading
import warnings

import losses
import lowtide
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from harness import DEVICE, ON_CPU, Plain, outcome
from losses import Batch
from torch.utils.dlpack import to_dlpack

pytestmark = pytest.mark.skipif(DEVICE == "mps", reason="only products are tiled on MPS")


def assert_identical(step, is_tiled=True):
    """`step(block, batch)` returns tensors."""
    budget = lowtide.Budget(extra="min")

    def on_new_batch(block):
        return step(block, Batch(sequences=2, vocabulary=2053))

    Plain(on_new_batch, contextlib.nullcontext()).assert_matches(outcome(on_new_batch, budget))
    assert not is_tiled or budget.last.tiled_bytes > 0


def through_pointer(x):
    array = (ctypes.c_float * x.numel()).from_address(x.data_ptr())
    return torch.tensor(np.array(array))


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def on_a_thread(x):
    thread = threading.Thread(target=lambda: found.append(x.detach().sort().values))
    found = []
    thread.start(), thread.join()
    return found[0]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().cpu().numpy() * 2).to(x.device)

    @staticmethod
    def backward(ctx, gradient):
        assert type(gradient) is torch.Tensor
        return gradient * 2


def below_python(x):
    with torch._C._DisableTorchDispatch():
        return x.detach() * 2


READERS = {
    "print": lambda x: repr(x) + f"{x[0, 0, 0]:.3f}",
    "list": lambda x: x[1, 2].tolist(),
    "item": lambda x: x[1, 2, 3].item(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "save": lambda x: saved_and_loaded(x.detach()),
    "copy": lambda x: copy.deepcopy(x.detach()),
    "storage": lambda x: x.new_empty(0).set_(x.untyped_storage()).clone(),
    "host": lambda x: torch.tensor(np.asarray(x.detach().cpu())),
    "sort": lambda x: x[1].sort().values,
    "columns": lambda x: x.transpose(1, 2).softmax(1),
    "bytes": lambda x: x.detach().view(torch.int32) + 1,
    "function": Doubling.apply,
    "thread": on_a_thread,
    "no dispatch": below_python,
}
if ON_CPU:
    READERS |= {
        "numpy": lambda x: torch.tensor(x.detach().numpy()),
        "pointer": through_pointer,
        "dlpack": lambda x: torch.from_dlpack(x.detach()).clone(),
        "capsule": lambda x: torch.from_dlpack(to_dlpack(x.detach())).clone(),
    }


@pytest.mark.parametrize("reader", READERS)
def test_any_reader_gets_the_values_before_backward_and_after_the_update(reader):
    def step(block, batch):
        optimizer = torch.optim.SGD(batch.head.parameters(), lr=10.0)
        with block:
            logits = batch.logits()
            scaled, late = logits / 3, logits * 2
            early = READERS[reader](scaled)
            losses.cross_entropy(batch, scaled).backward()
        optimizer.step()
        batch.hidden.data.zero_()
        return early, READERS[reader](late), READERS[reader](logits), batch.take_gradients()

    assert_identical(step)


def test_a_tensor_that_has_been_read_whole_is_a_plain_one():
    batch = Batch()
    with lowtide.Budget("min"):
        logits = batch.logits()
        logits.note, view = "kept", logits[1:]
        assert type(view) is not torch.Tensor
        logits.data_ptr()
    assert type(logits) is type(view) is torch.Tensor
    assert logits.note == "kept"
    assert view.data_ptr() == logits[1].data_ptr()


@pytest.mark.cpu
def test_scripts_and_compiled_code_get_plain_tensors():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.CompilationUnit("def f(x):\n  return x.sin().sum()\n").f
    graphs = []
    compiled = torch.compile(
        lambda x: x.cos().sum(),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )

    def step(block, batch):
        for _ in range(3):
            with block:
                (scripted(batch.logits()) + compiled(batch.logits())).backward()
        return batch.take_gradients()

    assert_identical(step, is_tiled=False)
    assert len(graphs) <= 2


def write_input(batch, logits, hidden):
    hidden.data.mul_(2)


def write_weight(batch, logits, hidden):
    batch.head.weight.data.add_(1)


def write_labels(batch, logits, hidden):
    batch.mask.data.logical_not_()


def write_logits(batch, logits, hidden):
    logits.data[:, 3:7].div_(2)


def write_columns(batch, logits, hidden):
    logits.data[..., 5] = -9.0


def write_through_numpy(batch, logits, hidden):
    for tensor in (logits, hidden):
        tensor.detach().numpy()[0] += 1 if ON_CPU else 0


@pytest.mark.parametrize(
    "write",
    [write_input, write_weight, write_labels, write_logits, write_columns]
    + [write_through_numpy] * ON_CPU,
)
def test_a_later_write_changes_only_what_it_would_plainly(write):
    def step(block, _):
        # So large that the inputs are not copied at once.
        batch = Batch(sequences=4, vocabulary=2053, width=64)
        with block:
            hidden = batch.hidden * 2
            logits = batch.head(hidden)
            before = logits * batch.mask[..., None]
            squares = logits * logits
            write(batch, logits, hidden)
            loss = sum(losses.cross_entropy(batch, it) for it in (before, logits, squares))
            loss.backward()
        return loss, before, logits, batch.take_gradients()

    assert_identical(step)


def test_writing_to_what_autograd_has_saved_raises_as_usual():
    batch = Batch()
    with pytest.raises(RuntimeError, match="modified by an inplace"), lowtide.Budget("min"):
        losses.cross_entropy(batch, batch.logits().tanh().mul_(2)).backward()


def test_a_write_that_lowtide_cannot_see_is_an_error():
    batch = Batch(width=64)
    with lowtide.Budget("min"):
        logits = batch.logits()
        thread = threading.Thread(target=batch.head.weight.detach().zero_)
        thread.start(), thread.join()
        with pytest.raises(lowtide.ReplayError, match="modified by an inplace"):
            logits.argmax(-1)
        del logits


def test_hooks_see_and_change_gradients():
    def step(block, batch):
        seen = []
        with block:
            logits = batch.logits()
            scaled = logits / 2
            logits.retain_grad()
            scaled.register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
            losses.dpo(batch, scaled).backward()
        return seen, logits.grad, batch.take_gradients()

    assert_identical(step)


def test_an_optimizer_may_step_inside_backward():
    def step(block, _):
        batch = Batch(sequences=2, width=64)

        def update(weight):
            weight.data.sub_(weight.grad, alpha=100)

        batch.head.weight.register_post_accumulate_grad_hook(update)
        with block:
            logits = batch.logits()
            losses.cross_entropy(batch, logits).backward()
        return logits

    assert_identical(step)


def test_a_graph_may_be_used_twice_differentiated_or_left_for_later():
    def step(block, batch):
        with block:
            loss = losses.capped(batch, batch.logits())
            loss.backward(retain_graph=True)
            [gradient] = torch.autograd.grad(loss, batch.hidden, create_graph=True)
            gradient.square().sum().backward()
            later = losses.dpo(batch, batch.logits())
        later.backward()
        return gradient, batch.take_gradients()

    assert_identical(step)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_and_other_hooks_take_deferred_tensors(reentrant):
    def step(block, batch):
        with block:
            logits = batch.logits() / 2
            loss = torch.utils.checkpoint.checkpoint(
                losses.smoothed, batch, logits, use_reentrant=reentrant
            )
            loss = loss + lowtide.checkpoint(losses.entropy, batch, batch.logits())
            with torch.autograd.graph.save_on_cpu():
                loss = loss + losses.dpo(batch, logits)
            loss.backward()
        return loss, batch.take_gradients()

    assert_identical(step)


def test_a_gradient_that_reads_other_rows_is_not_written_over_the_logits():
    def step(block, batch):
        with block:
            logits = batch.logits()
            (logits[:, 20:] - logits[:, :-20]).logsumexp(-1).mean().backward()
        return batch.take_gradients()

    assert_identical(step)


def test_a_trained_temperature_and_a_long_chain_keep_their_bits():
    def step(block, batch):
        temperature = torch.tensor(1.5, requires_grad=True)
        with block:
            logits = batch.logits() / temperature
            for _ in range(120):
                logits = -logits
            losses.cross_entropy(batch, logits).backward()
        return temperature.grad, batch.take_gradients()

    assert_identical(step)


@pytest.mark.cpu
def test_bad_calls_raise_what_they_would_plainly():
    batch = Batch()
    with lowtide.Budget("min"):
        logits = batch.logits().flatten(0, 1)
        with pytest.raises(IndexError, match="out of bounds"):
            F.cross_entropy(logits, batch.tokens.flatten() + batch.vocabulary)
        with pytest.raises(RuntimeError, match="must match the size"):
            logits + torch.ones(7)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            batch.hidden.flatten(0, 1) @ torch.ones(17, 4096)


@pytest.mark.cpu
def test_running_out_of_memory_for_a_reader_says_why():
    batch = Batch(sequences=16)
    budget = lowtide.Budget(extra="4MB", exact=False, simulate_oom=True)
    why = r"Tensor.numpy needs all of a tensor of 8.1 MiB"
    with pytest.raises(lowtide.BudgetError, match=why), budget:
        batch.logits().detach().numpy()


def test_a_loss_that_waits_for_its_backward_can_be_read_at_any_time():
    batch = Batch()
    expected = losses.cross_entropy(batch, batch.logits()).item()
    with lowtide.Budget("min", exact=False):
        first = losses.cross_entropy(batch, batch.logits())
        halved = (first / torch.tensor(2)).detach()
        first *= 4
        assert (first.item(), float(halved)) == pytest.approx((4 * expected, expected / 2))
        second, unused = (losses.cross_entropy(batch, batch.logits()) for _ in range(2))
        second.backward()
        assert type(second) is torch.Tensor
    batch.head.weight.data.zero_()
    assert [second.item(), unused.item()] == pytest.approx([expected, expected])


@pytest.mark.skipif(DEVICE != "cuda", reason="it needs streams")
def test_a_tensor_may_be_read_on_another_stream():
    def step(block, batch):
        side = torch.cuda.Stream()
        with block:
            logits = batch.logits()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                best = (logits.detach() * 2).max(-1).values
            torch.cuda.current_stream().wait_stream(side)
            losses.cross_entropy(batch, logits).backward()
        return best, batch.take_gradients()

    assert_identical(step, is_tiled=False)


@pytest.mark.slow
@pytest.mark.cpu
def test_an_extension_may_take_the_pointer(tmp_path):
    from torch.utils.cpp_extension import load_inline

    source = "float last(at::Tensor x) { return x.data_ptr<float>()[x.numel() - 1]; }"
    extension = load_inline("reader", source, functions="last", build_directory=str(tmp_path))

    def step(block, batch):
        with block:
            logits = batch.logits()
            losses.cross_entropy(batch, logits).backward()
            return extension.last(logits / 3), batch.take_gradients()

    assert_identical(step)


def assigned(logits):
    earlier = logits.detach()
    logits.data = logits.data * 2
    return earlier.clone(), logits


def written_in_a_hook(logits):
    capped = logits.tanh()
    loss = capped.logsumexp(-1).sum()
    capped.register_hook(lambda _: capped.data.mul_(0.5).new_empty(0).sum().item() or None)
    return loss.backward()


def times_integers(logits):
    halves, counts = logits.bfloat16(), torch.arange(301, 431).view(2, 65, 1)
    return (halves * counts[0, 0]).logsumexp(-1), (logits.bfloat16() / counts).max(-1).values


ODD_USES = [
    *(assigned, written_in_a_hook, times_integers),
    lambda x: torch.as_strided_copy((x * 2)[1, 40:], (5, 5), (2053, 1), 7),
    lambda x: x.detach()[0].add_(x.detach()[1]).clone(),
]


@pytest.mark.parametrize("use", ODD_USES)
def test_odd_uses_keep_their_bits(use):
    def step(block, batch):
        with block:
            results = use(batch.logits())
        return results, batch.take_gradients()

    assert_identical(step, is_tiled=False)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("ending", ["backward", "failure"])
def test_a_write_that_leaves_the_version_alone_is_an_error(exact, ending):
    batch = Batch(width=64)
    with contextlib.suppress(ZeroDivisionError), lowtide.Budget(extra="min", exact=exact):
        logits = batch.logits()
        loss = logits.logsumexp(-1).sum()
        if ending == "failure":
            raise ZeroDivisionError
        logits = None
    batch.head.weight.data.mul_(2)
    with pytest.raises(lowtide.ReplayError, match="had put off"):
        logits.tolist() if ending == "failure" else loss.backward()


def test_a_lossy_budget_may_tile():
    batch = Batch(sequences=16, width=256)
    batch.logits = lambda: batch.head(batch.hidden.sin().cos().exp())
    expected = batch.train(losses.cross_entropy)
    budget = lowtide.Budget(extra="min", lossy="fp8")
    for _ in range(3):
        with budget:
            found = batch.train(losses.cross_entropy)
        for it, own in zip(found, expected, strict=True):
            assert (it - own).norm() < 0.1 * own.norm()
    assert budget.last.tiled_bytes > 0
