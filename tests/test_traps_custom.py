"""Custom Functions and custom ops: replayed where that is safe, and with nothing done twice."""

import _thread
import collections
import ctypes
import functools
import gc
import io
import itertools
import random
import sys
import threading
import types
import weakref

import lowtide
import numpy as np
import pytest
import torch
from harness import (
    MIB,
    ON_CPU,
    assert_identical,
    assert_stack_matches_checkpointing,
    replay_forced,
    through,
)
from lowtide._torch import pool
from torch import nn

hidden_address = torch._C.TensorBase.data_ptr


def launch(out, value):
    """Writes `value` to `out` as an extension's kernel would, unseen by the dispatcher."""
    hidden_address(out)
    with torch._C._DisableTorchDispatch():
        out.copy_(value())


def function_of(forward):
    """A Function that saves its first input and its result."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *args):
            result = forward(x, *args)
            ctx.save_for_backward(x, result)
            return result

        @staticmethod
        def backward(ctx, grad):
            x, result = ctx.saved_tensors
            return grad * (x + result), *[None] * (len(ctx.needs_input_grad) - 1)

    return Kernel.apply


def tanh_kernel(x, scale=1):
    out = torch.empty_like(x)
    launch(out, lambda: x.tanh() * scale)
    return out


def accumulating_kernel(x):
    out = torch.zeros_like(x)
    launch(out, lambda: out + x.tanh())
    return out


def only_aten(x):
    out = x.clone()
    out[:, 1].add_(out[:, 0])
    return out.tanh_()


def dropping_kernel(x):
    noise, out = torch.rand_like(x), torch.empty_like(x)
    launch(out, lambda: x.tanh() * (noise > 0.1))
    return out


@torch.library.custom_op("lowtide_tests::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


@torch.library.custom_op("lowtide_tests::squash_into", mutates_args=("out",))
def squash_into(out: torch.Tensor, x: torch.Tensor) -> None:
    torch.tanh(x, out=out)


@torch.library.custom_op("lowtide_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x.tanh() * torch.rand_like(x)


def save_output(ctx, inputs, output):
    ctx.save_for_backward(output)


for op in (squash, jitter):
    op.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0], setup_context=save_output)


def with_out_argument(x):
    out = torch.empty_like(x)
    squash_into(out, x)
    return out


# With one kernel for all devices, an op is taken apart before any mode sees it.
library = torch.library.Library("lowtide_tests", "FRAGMENT")
library.define("composite(Tensor x) -> Tensor")


def composite(x):
    out = torch.zeros_like(x)
    with torch._C._DisableTorchDispatch():
        out.add_(x.tanh())
    return out


library.impl("composite", composite, "CompositeImplicitAutograd")


class InPlace(torch.autograd.Function):
    """As Liger's rotary embedding, it writes to its input and does not say so."""

    @staticmethod
    def forward(ctx, x):
        launch(x, lambda: x * 0.5)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.5


class Statistics(torch.autograd.Function):
    """It has a separate `setup_context`, and returns what it saves."""

    @staticmethod
    def forward(x, power=2):
        out, scale = torch.empty_like(x), x.new_empty(len(x), 1)
        launch(scale, lambda: x.pow(power).mean(1, keepdim=True).rsqrt())
        launch(out, lambda: x * scale)
        return out, scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx, grad, _):
        out, scale = ctx.saved_tensors
        return grad * scale * out, None


class Casting(torch.autograd.Function):
    @staticmethod
    @functools.partial(torch.amp.custom_fwd, device_type="cpu" if ON_CPU else "cuda")
    def forward(ctx, x):
        half = x @ x.new_ones(x.shape[1], x.shape[1]).div(x.shape[1])
        ctx.save_for_backward(out := tanh_kernel(half))
        return out.float()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def under_autocast(x):
    with torch.autocast(x.device.type, torch.float16):
        return Casting.apply(x)


inner = function_of(tanh_kernel)
KERNELS = {
    "raw pointer": function_of(tanh_kernel),
    "raw pointer into zeros": function_of(accumulating_kernel),
    "only ATen": function_of(only_aten),
    "random": function_of(dropping_kernel),
    "op": squash,
    "random op": jitter,
    "op in a Function": function_of(lambda x: squash(x)),
    "op with an out argument": function_of(with_out_argument),
    "composite op": function_of(lambda x: torch.ops.lowtide_tests.composite(x)),
    "in place": lambda x: InPlace.apply(x).sin(),
    "setup_context": lambda x: Statistics.apply(x)[0],
    "autocast": under_autocast,
    "nested": function_of(lambda x: tanh_kernel(inner(x) * 2)),
}


class Layer(nn.Module):
    def __init__(self, kernel, width=32):
        super().__init__()
        self.kernel = kernel
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.kernel(self.up(x)))


@pytest.mark.usefixtures("small_workspaces")
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_take_no_more_than_under_checkpointing(name):
    # The CPU's generator cannot be rewound beside other threads, such as the test runner's.
    if ON_CPU and "random" in name and _thread._count():
        return through(repeated(KERNELS[name]), (8, 8))
    assert_stack_matches_checkpointing(lambda: Layer(KERNELS[name]), torch.randn(1024, 32))


def repeated(kernel, *args):
    """A step through several calls, so that both watched ones and later ones are replayed."""

    def function(x):
        for _ in range(5):
            x = kernel(x + 1, *args).sin().cos()
        return x

    return function


class Counter:
    count = 0

    def add(self):
        self.count += 1


COUNT = 0


def counters():
    """Each is something to do in a call, and a way to tell how often it has been done."""
    calls, table, thing, space = [], {"n": 0}, Counter(), types.SimpleNamespace(n=0)
    count, ticks, text, array = 0, itertools.count(), io.StringIO(), np.zeros(1)
    buffer, generator, own = torch.zeros(()), random.Random(0), type("Own", (), {"n": 0})
    module, append = nn.Module(), calls.append
    module.n = 0

    def rebind_global():
        global COUNT
        COUNT += 1

    def rebind_free():
        nonlocal count
        count += 1

    def set_item():
        table["n"] += 1

    def bump(owner):
        owner.n += 1

    def remember(calls=[]):  # noqa: B006
        calls.append(1)

    def imported():
        from sys import path_importer_cache as cache

        cache["lowtide"] = cache.get("lowtide", 0) + 1

    singleton, bounded = functools.cache(lambda: Counter()), functools.lru_cache(1)(lambda: [])
    cached_buffer, decorated = functools.cache(lambda: torch.zeros(())), torch.no_grad()(lambda: 0)
    decorated.n = 0
    start = COUNT
    return {
        "list": (lambda: calls.append(1), lambda: len(calls)),
        "bound method": (lambda: append(1), lambda: len(calls)),
        "dict": (set_item, lambda: table["n"]),
        "global": (rebind_global, lambda: COUNT - start),
        "nonlocal": (rebind_free, lambda: count),
        "instance": (lambda: thing.add(), lambda: thing.count),
        "namespace": (lambda: bump(space), lambda: space.n),
        "class": (lambda: bump(own), lambda: own.n),
        "module": (lambda: bump(module), lambda: module.n),
        "setattr": (lambda: setattr(own, "n", own.n + 1), lambda: own.n),
        "default": (remember, lambda: len(remember.__defaults__[0])),
        "import": (imported, lambda: sys.path_importer_cache.pop("lowtide")),
        "cached": (lambda: singleton().add(), lambda: singleton().count),
        "cached list": (lambda: bounded().append(1), lambda: len(bounded())),
        "cached tensor": (lambda: cached_buffer().add_(1), lambda: cached_buffer().item()),
        "decorated function": (lambda: bump(decorated), lambda: decorated.n),
        "partial": (functools.partial(print, file=text), lambda: len(text.getvalue())),
        "seed": (lambda: torch.manual_seed(0), lambda: None),
        "iterator": (lambda: next(ticks), lambda: next(ticks)),
        "print": (lambda: print(file=text), lambda: len(text.getvalue())),
        "array": (lambda: np.add(array, 1, out=array), lambda: array.tolist()),
        "tensor": (lambda: buffer.add_(1), lambda: buffer.item()),
        "raw tensor": (lambda: launch(buffer, lambda: buffer + 1), lambda: buffer.item()),
        "generator": (lambda: generator.random(), generator.random),
        "random": (lambda: random.random(), random.random),
        "numpy.random": (lambda: np.random.rand(), np.random.rand),
        "host generator": (
            lambda: torch.rand((), device="cpu"),
            lambda: torch.rand(1, device="cpu"),
        ),
    }


op_names = (f"lowtide_tests::made_{it}" for it in itertools.count())


def op_of(forward):
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return forward(x)

    op = torch.library.custom_op(next(op_names), kernel, mutates_args=())
    op.register_autograd(lambda ctx, grad: grad * ctx.saved_tensors[0], setup_context=save_output)
    return op


@pytest.mark.parametrize("wrap", [function_of, op_of])
@pytest.mark.parametrize("name", counters())
def test_nothing_that_a_call_counts_happens_twice(name, wrap):
    def step(block):
        act, read = counters()[name]
        kernel = wrap(lambda x: (act(), tanh_kernel(x))[1])
        x = torch.randn(64, requires_grad=True)
        with block:
            repeated(kernel)(x).sum().backward()
        return x.grad, read()

    assert_identical(step)


@pytest.mark.parametrize("rows", [4, 2**15])
@pytest.mark.parametrize("how", ["visibly", "unseen", "in an op", "as an attribute", "in a list"])
def test_what_a_call_writes_to_its_arguments_happens_once(how, rows):
    @torch.library.custom_op(next(op_names), mutates_args=())
    def lying(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        launch(total, lambda: total + 1)
        return x.tanh()

    def forward(x, total):
        if how == "in an op":
            return lying(x, total)
        if how == "visibly":
            total.add_(1)
        elif how == "unseen":
            launch(total, lambda: total + 1)
        elif how == "as an attribute":
            total.calls += 1
        else:
            total.append(1)
        return tanh_kernel(x)

    def step(block):
        x, total = torch.randn(64, requires_grad=True), torch.zeros(rows)
        total.calls, calls = 0, []
        with block:
            given = calls if how == "in a list" else total
            repeated(function_of(forward), given)(x).sum().backward()
        return x.grad, total, total.calls, calls

    assert_identical(step)


def test_the_report_says_why_a_call_is_kept():
    calls = []
    kernel = function_of(lambda x: (calls.append(1), tanh_kernel(x))[1])
    with lowtide.Budget("min") as budget:
        repeated(kernel)(torch.randn(64, requires_grad=True)).sum().backward()
    assert "Kernel.forward is not run again because it changes Python state" in str(budget.last)


@pytest.mark.parametrize("case", ["helper", "write", "raw write", "draw", "kernel", "attribute"])
def test_a_later_call_takes_a_branch_that_the_first_did_not(case):
    def step(block):
        log = []

        def note():
            log.append(1)

        def forward(x, total, turn):
            is_late = turn == 102
            if case == "kernel":
                return accumulating_kernel(x) if is_late else x.tanh()
            if is_late and case == "helper":
                note()
            elif is_late and case == "write":
                total.add_(1)
            elif is_late and case == "raw write":
                launch(total, lambda: total + 1)
            elif is_late and case == "draw":
                return dropping_kernel(x)
            return tanh_kernel(x, getattr(total, "scale", 1))

        kernel, total = function_of(forward), torch.zeros(2**15)
        h = x = torch.randn(64, requires_grad=True)
        with block:
            for turn in range(100, 105):
                if turn == 102 and case == "attribute":
                    total.scale = 2
                h = kernel(h + 1, total, turn).sin().cos()
            h.sum().backward()
        return x.grad, total, len(log)

    assert_identical(step)


def test_a_kernel_that_writes_to_its_input_only_if_that_is_contiguous():
    class Residual(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, residual):
            residual = residual.contiguous()
            launch(residual, lambda: residual + x)
            ctx.save_for_backward(out := tanh_kernel(x))
            return out, residual.view_as(residual)

        @staticmethod
        def backward(ctx, grad, other):
            return grad * ctx.saved_tensors[0] + other, other

    def function(x):
        total = 0
        for index in range(3):
            with lowtide.keep():
                residual = x * 2
            out, residual = Residual.apply(x + index, residual if index else residual.t())
            total = total + residual.sin() * out.cos()
        return total

    through(function, (16, 16))


def test_keep_inside_a_forward_stops_it_from_running_again():
    def forward(x):
        with lowtide.keep():
            return tanh_kernel(x)

    with lowtide.Budget("min") as budget:
        repeated(function_of(forward))(torch.randn(64, requires_grad=True)).sum().backward()
    assert "keep, so its results are kept" in str(budget.last)


def test_a_replay_leaves_a_container_as_its_owner_has_arranged_it():
    def step(block):
        table = collections.OrderedDict(a=1, b=2)
        kernel, x = function_of(lambda x: tanh_kernel(x, table["a"])), torch.randn(64)
        with block:
            loss = repeated(kernel)(x.requires_grad_()).sum()
            table.update(a=3, c=4)
            table.move_to_end("a")
            loss.backward()
        return x.grad, list(table.items())

    assert_identical(step)


@pytest.mark.cpu
def test_threads_that_share_a_function_leave_its_class_as_it_was():
    class Inheriting(InPlace):
        pass

    def train_for_a_while():
        with lowtide.Budget("min"):
            for _ in range(100):
                Inheriting.apply(torch.ones(4, requires_grad=True) * 2).sum().backward()

    threads, interval = (
        [threading.Thread(target=train_for_a_while) for _ in range(3)],
        sys.getswitchinterval(),
    )
    sys.setswitchinterval(1e-6)
    try:
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    finally:
        sys.setswitchinterval(interval)
    assert "forward" not in vars(Inheriting)
    assert gc.isenabled()


def test_a_call_that_counts_only_now_and_then():
    def step(block):
        large = []

        def note():
            large.append(1)

        def forward(x):
            if x.abs().sum() > 40:
                note()
            return tanh_kernel(x)

        x, kernel = torch.ones(64, requires_grad=True), function_of(forward)
        with block:
            sum(kernel(x * scale).sin().sum() for scale in (0.1, 0.2, 1, 2)).backward()
        return x.grad, len(large)

    assert_identical(step)


@pytest.mark.cpu
def test_a_collective_inside_a_call_runs_once(tmp_path):
    dist = torch.distributed
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(tmp_path / "s"), 1), rank=0, world_size=1
    )

    def forward(x):
        dist.all_reduce(out := tanh_kernel(x))
        return out

    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for wrap in (function_of, op_of):
                through(repeated(wrap(forward)), (64,))
    finally:
        dist.destroy_process_group()
    # Two kinds, each plainly and under a budget.
    assert sum(it.name == "gloo:all_reduce" for it in profile.events()) == 2 * 2 * 5


SETTINGS = {"scale": 1}


@pytest.mark.parametrize("wrap", [function_of, op_of])
def test_a_replay_reads_the_python_state_of_its_first_run(wrap):
    def step(block):
        config, x = Counter(), torch.randn(64, requires_grad=True)
        kernel = wrap(lambda x: tanh_kernel(x, config.scale * SETTINGS["scale"]))
        with block:
            h = x
            for index in range(5):
                config.scale, SETTINGS["scale"] = 1.5 + index, 0.5 + index // 2
                h = kernel(h + 1).sin()
            config.scale = SETTINGS["scale"] = 0.25
            h.sum().backward()
        return x.grad, config.scale, SETTINGS["scale"]

    assert_identical(step)


@pytest.mark.cpu
@pytest.mark.parametrize("wrap", [function_of, op_of])
def test_a_kernel_that_does_not_repeat_costs_memory_and_not_the_step(wrap):
    libc = ctypes.CDLL(None)

    def noisy(x):
        out = torch.empty_like(x)
        launch(out, lambda: x.tanh() * (libc.rand() % 1000 + 1))
        return out

    x, results = torch.randn(64, requires_grad=True), []
    kernel = wrap(noisy)
    with replay_forced(), lowtide.Budget("min") as budget:
        for _ in range(3):
            result = kernel(x + 1)
            results.append((result.sum(), result.detach().tolist()))
        del result
        for total, values in results:
            assert total.grad_fn.next_functions[0][0].saved_tensors[-1].tolist() == values
    assert "could not be shown to give the same bits twice" in str(budget.last)


@pytest.mark.cpu
@pytest.mark.parametrize("is_op", [False, True])
def test_what_a_kernel_leaves_unwritten_is_kept(is_op):
    """Fresh memory is all zeros in forward, so a second run would seem to repeat."""

    @torch.library.custom_op(next(op_names), mutates_args=("out",))
    def fill_half(out: torch.Tensor, x: torch.Tensor) -> None:
        out[: len(x)] = x.cos()

    class Padded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            scratch = x.new_empty(2 * len(x))
            fill_half(scratch, x) if is_op else launch(scratch[: len(x)], x.cos)
            ctx.save_for_backward(scratch)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0][: len(grad)]

    def step(block):
        x = torch.randn(64, requires_grad=True)
        with block:
            with pool.poisoned(b"\0"):
                loss = repeated(Padded.apply)(x).sum()
            with pool.poisoned(b"\1"):
                loss.backward()
        return x.grad

    assert_identical(step)


def test_a_kernel_that_adds_zeros_at_first():
    """As a LoRA adapter does, in place, until it has been trained."""

    class Adapter(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            launch(x, lambda: x + weight)
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return grad, grad

    def step(block):
        x, weight = torch.randn(64), torch.zeros(64, requires_grad=True)
        for _ in range(2):
            with block:
                repeated(Adapter.apply, weight)(x * weight).sum().backward()
            weight.data -= weight.grad
        return weight

    assert_identical(step)


def test_an_exception_inside_a_watched_call_leaves_nothing_behind():
    def forward(x):
        launch(x, lambda: x * 2)
        x.data_ptr()
        raise KeyError

    def function(x):
        with pytest.raises(KeyError):
            function_of(forward)(x)
        assert sys.getprofile() is None
        return x.sin()

    through(function, (64,))


def test_a_garbage_collection_is_not_taken_for_the_calls_own_work():
    phases, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda phase, info: phases.append(phase))
    gc.set_threshold(1, 10**6, 10**6)
    try:
        with lowtide.Budget("min") as budget:
            repeated(function_of(tanh_kernel))(torch.randn(64, requires_grad=True)).sum().backward()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert phases and gc.isenabled()
    assert "not run again" not in str(budget.last)


def test_a_profiler_keeps_its_hook():
    events = []

    def hook(frame, event, arg):
        events.append(frame.f_code.co_name)

    sys.setprofile(hook)
    try:
        through(repeated(function_of(tanh_kernel)), (64,))
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert "tanh_kernel" in events


def test_what_a_call_refers_to_dies_with_its_graph():
    config = Counter()
    config.weights = torch.zeros(MIB)
    kernel = function_of(lambda x, config=config: tanh_kernel(x, config.count + 1))
    through(repeated(kernel), (64,))
    alive = weakref.ref(config)
    del config, kernel
    gc.collect()
    assert alive() is None
