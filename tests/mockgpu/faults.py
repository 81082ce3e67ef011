"""What a GPU may do to a replay: other streams, kernels that do not repeat, searches, capture."""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import threading
import warnings

import lowtide
import mockcuda
import pytest
import torch
import torch.nn.functional as F
from harness import MIB, Tower, assert_identical, outcome, peak_of, replay_forced, through
from lowtide._engine import session
from lowtide._torch import devices, storages
from torch import nn

aten = torch.ops.aten
SIZE = 2**18


@contextlib.contextmanager
def beside(side, joins=True):
    """Forks to `side`, as a careful user does, and joins again."""
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    if joins:
        torch.cuda.current_stream().wait_stream(side)


def saved_by_another_stream(x, side):
    with beside(side):
        h = x * 2
    return h.sin()


def read_by_another_stream(x, side):
    with beside(side):
        h = x * 2
    return (h + 1).sin()


def overwritten_after_another_stream_read_it(x, side):
    def region(x):
        h = x * 2
        with beside(side):
            other = h + 1
        return h.add_(1) * other

    return lowtide.checkpoint(region, x)


def copied_to_be_overwritten(x, side):
    with beside(side):
        h = x * 2
        other = h + 1
        h.add_(1)
    return h * other


def recomputed_before_its_input_changes(x, side):
    shift = torch.ones(SIZE)
    with beside(side):
        y = (x + shift).sin()
    shift.add_(1)
    return y


def dropped_while_another_stream_reads_it(x, side):
    h = x * 2
    with beside(side, joins=False):
        y = h.sin()
    del h
    other = x * 3 + 1
    torch.cuda.current_stream().wait_stream(side)
    return y * other


def add_and_fetch_more(x, fetched, side):
    def fetch(_):
        with torch.cuda.stream(side):
            more.extend(torch.ones(SIZE, device="cuda") for _ in range(8))

    start, more = x * 2, []
    start.register_hook(fetch)
    y = (start + fetched).sin()
    side.wait_stream(torch.cuda.current_stream())
    return y


def prefetched_on_another_stream(x, side):
    with beside(side):
        batch = torch.ones(SIZE)
    return add_and_fetch_more(x, batch, side)


def written_in_halves(x, side):
    x, mask = x * 2, torch.zeros(SIZE, dtype=torch.bool)
    with beside(side, joins=False):
        mask[: SIZE // 2].bernoulli_(0.5)
    mask[SIZE // 2 :].bernoulli_(0.5)
    torch.cuda.current_stream().wait_stream(side)
    return x.masked_fill(mask, 0)


def weight_fetched_on_another_stream(x, side):
    with beside(side):
        weight = nn.Parameter(torch.ones(SIZE), requires_grad=False)
    return add_and_fetch_more(x, weight, side)


def dropped_before_the_streams_join(x, side):
    with beside(side, joins=False):
        y = (x * 2).sin()
    other = x * 3
    torch.cuda.current_stream().wait_stream(side)
    return y * other


def packed_before_the_streams_join(x, side):
    with beside(side, joins=False):
        y = F.dropout(x, 0.5)
    other = x * 3
    torch.cuda.current_stream().wait_stream(side)
    return y * other


# Each program, and the call by which lowtide keeps it in order: a method, and which use of it.
PROGRAMS = [
    (saved_by_another_stream, "wait_for", 0),
    (read_by_another_stream, "wait_for", 0),
    (overwritten_after_another_stream_read_it, "wait_for", 1),
    (copied_to_be_overwritten, "wait_for", 0),
    (recomputed_before_its_input_changes, "wait_for", 0),
    (dropped_while_another_stream_reads_it, "record_stream", 0),
    (prefetched_on_another_stream, "record_stream", 1),
    (weight_fetched_on_another_stream, "record_stream", 1),
    (written_in_halves, "wait_for", 0),
]


def step_of(program):
    def step(block):
        x, side = torch.randn(SIZE, requires_grad=True), torch.cuda.Stream()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with block, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
            y = program(x, side)
            y.sum().backward()
        return y, x.grad

    return step


@pytest.mark.parametrize(("program", "method", "index"), PROGRAMS)
def test_each_wait_is_there_and_is_needed(program, method, index, monkeypatch):
    assert_identical(step_of(program))
    assert mockcuda.take_races() == []

    device, calls = devices.require("cuda"), itertools.count()
    real = getattr(devices.Cuda, method)

    def all_but_one(self, *args):
        return contextlib.nullcontext() if next(calls) == index else real(self, *args)

    monkeypatch.setattr(type(device), method, all_but_one)
    with replay_forced():
        step_of(program)(lowtide.Budget(extra="min"))
    assert mockcuda.take_races() != []


@pytest.mark.parametrize(
    "program", [dropped_before_the_streams_join, packed_before_the_streams_join]
)
def test_dropping_does_not_make_one_stream_wait_for_another(program, monkeypatch):
    real = devices.Cuda.wait_for

    def only_in_backward(device, stream):
        assert not in_forward
        real(device, stream)

    def watched(x, side):
        in_forward.append(True)
        y = program(x, side)
        in_forward.clear()
        return y

    in_forward = []
    monkeypatch.setattr(devices.Cuda, "wait_for", only_in_backward)
    assert_identical(step_of(watched))


def test_quantizing_to_fp8_keeps_the_streams_in_order():
    side, layers = torch.cuda.Stream(), nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8)))
    x, budget = torch.randn(1024, 2048), lowtide.Budget(extra="84MiB", lossy="fp8")
    layers.requires_grad_(False)
    scale = torch.ones(2048, requires_grad=True)
    for _ in range(2):
        with budget, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
            with beside(side, joins=False):
                h = x
                for layer in layers:
                    h = F.gelu(layer(h * scale))
            other = torch.ones(10 * MIB).sum()
            torch.cuda.current_stream().wait_stream(side)
            (h.sum() * other).backward()
            del h
    assert budget.last.rounded_bytes > 0


def flip_two_signs(values):
    values[[1, 3]] *= -1


def trade_an_ulp(values):
    values.view(torch.int32)[[0, 2]] += torch.tensor([1, -1], dtype=torch.int32, device="cpu")


def swap_neighbours(values):
    values[[4, 6]] = values[[6, 4]]


def change_the_last_bit(values):
    values.view(torch.uint8)[-1] ^= 1


def on_its_second_run(damage):
    runs = itertools.count(1)

    def fault(compute, *args, **kwargs):
        result = compute(*args, **kwargs)
        if next(runs) == 2:
            damage(result.view(-1))
        return result

    return fault


@pytest.mark.parametrize("size", [SIZE, 50257, 13])
@pytest.mark.parametrize(
    "damage", [flip_two_signs, trade_an_ulp, swap_neighbours, change_the_last_bit]
)
def test_a_kernel_that_does_not_repeat_is_named_and_then_kept(damage, size):
    x, budget = torch.randn(size, requires_grad=True), lowtide.Budget(extra="min")
    (expected,) = torch.autograd.grad(x.erf().sin().sum(), x)
    with replay_forced(), mockcuda.planted(aten.erf.default, on_its_second_run(damage)):
        for is_first in (True, False):
            raises = pytest.raises(lowtide.ReplayError, match=r"aten\.erf\.default at .*faults\.py")
            with raises if is_first else contextlib.nullcontext(), budget:
                (found,) = torch.autograd.grad(x.erf().sin().sum(), x)
    assert torch.equal(found, expected)


def test_an_optimizer_in_a_gradient_hook_applies_no_wrong_gradient():
    weight = nn.Parameter(torch.randn(SIZE))
    before, optimizer = weight.detach().clone(), torch.optim.SGD([weight], lr=1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    fault = mockcuda.planted(aten.erf.default, on_its_second_run(flip_two_signs))
    with replay_forced(), fault, pytest.raises(lowtide.ReplayError), lowtide.Budget(extra="min"):
        weight.erf().sin().sum().backward()
    assert torch.equal(weight, before)


@pytest.mark.parametrize("is_budgeted", [False, True])
def test_an_update_by_hand_in_a_gradient_hook_applies_no_wrong_gradient(is_budgeted, monkeypatch):
    # A tape remembers which lines to distrust.
    monkeypatch.setattr(session._threads, "recorder", None, raising=False)

    def update(weight):
        weight.data -= weight.grad

    weight = nn.Parameter(torch.randn(SIZE))
    before = weight.detach().clone()
    weight.register_post_accumulate_grad_hook(update)
    fault = mockcuda.planted(aten.erf.default, on_its_second_run(flip_two_signs))
    block = lowtide.Budget(extra="min") if is_budgeted else contextlib.nullcontext()
    with replay_forced(), fault, pytest.raises(lowtide.ReplayError), block:
        lowtide.checkpoint(lambda: weight.erf().sin().sum()).backward()
    assert torch.equal(weight, before)


@pytest.mark.parametrize("op", [aten.add_.Tensor, aten.__rshift__.Tensor])
def test_a_mask_that_is_packed_or_unpacked_wrongly_raises(op):
    def fault(compute, *args, **kwargs):
        result = compute(*args, **kwargs)
        if result.dtype is torch.int64:
            result.view(-1)[5] ^= 1
        return result

    x = torch.randn(SIZE, requires_grad=True)
    raises = pytest.raises(lowtide.ReplayError, match="native_dropout")
    with mockcuda.planted(op, fault), raises, lowtide.Budget(extra="min"):
        F.dropout(x, 0.5).sum().backward()


@pytest.mark.parametrize("size", [1, 1087, 1089, 2**14, 50257 * 4, 1021 * 768, 2**24 + 2, 2**25])
def test_a_checksum_is_two_launches_and_no_wait(size):
    storage = torch.zeros(size, dtype=torch.uint8).untyped_storage()
    devices.require("cuda").prepare()
    launches, waits = mockcuda.launches(), mockcuda.waits()
    storages.checksum(storage)
    assert 1 <= mockcuda.launches() - launches <= 2
    assert mockcuda.waits() == waits


def not_supported(compute, *args, **kwargs):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")


def not_supported_for_long_rows(compute, matrix, *args, **kwargs):
    return (not_supported(compute) if matrix.size(1) > 1024 else compute)(matrix, *args, **kwargs)


def zeros_for_pages(compute, matrix, *args, **kwargs):
    return compute(matrix, *args, **kwargs).mul_(matrix.shape != (32, 1024))


@pytest.mark.parametrize("product", [not_supported, not_supported_for_long_rows, zeros_for_pages])
def test_checksums_work_without_a_sound_product_of_bytes(product, monkeypatch):
    # A recorder remembers which products the device has.
    monkeypatch.setattr(session, "_threads", threading.local())
    monkeypatch.setattr(storages, "_unsupported", set())
    untried = functools.cache(storages.multiplies_exactly.__wrapped__)
    monkeypatch.setattr(storages, "multiplies_exactly", untried)
    with mockcuda.planted(aten._int_mm.out, product):
        test_a_kernel_that_does_not_repeat_is_named_and_then_kept(flip_two_signs, SIZE)
        storage = torch.zeros(8 * MIB, dtype=torch.uint8).untyped_storage()
        launches = mockcuda.launches()
        storages.checksum(storage)
        assert mockcuda.launches() - launches <= 24


def test_the_one_wrong_value_among_many_small_ones_is_named():
    def damage_the_late_one(compute, x, *args, **kwargs):
        result = compute(x, *args, **kwargs)
        return result.neg_() if next(runs) == 2 else result

    x, runs = torch.randn(4096, requires_grad=True), itertools.count(1)
    raises = pytest.raises(lowtide.ReplayError, match=r"recomputing aten\.erf")
    with mockcuda.planted(aten.erf.default, damage_the_late_one), raises:
        terms = [
            lowtide.checkpoint(lambda i=i: (x + i if i != 37 else x.erf()).sin()) for i in range(99)
        ]
        sum(terms).sum().backward()


def test_a_backward_waits_for_the_device_once():
    tower, x, budget = Tower(), torch.randn(2048, 64), lowtide.Budget(extra="min")
    for _ in range(3):
        with budget:
            waits = mockcuda.waits()
            tower.train_on(x)
            assert mockcuda.waits() == waits + 1
        assert budget.last.recomputed_ops > 20


def noisy(compute, *args, **kwargs):
    """Stands for atomic additions."""
    result = compute(*args, **kwargs)
    if not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic):
        result.mul_(1 + int.from_bytes(os.urandom(2)) * 2**-23)
    return result


@contextlib.contextmanager
def determinism(is_on):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(is_on, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=True)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_transposed_convolution_is_replayed_only_in_deterministic_mode(is_deterministic):
    layer, x = nn.ConvTranspose2d(4, 4, 2, 2), torch.randn(2, 4, 32, 32)
    budget = lowtide.Budget(extra="min")
    fault = mockcuda.planted(aten.slow_conv_transpose2d.default, noisy)
    with determinism(is_deterministic), fault, replay_forced(), budget:
        layer(x).sin().sum().backward()
    assert budget.last.recomputed_ops == is_deterministic
    assert ("use_deterministic_algorithms" in str(budget.last)) != is_deterministic


@pytest.mark.parametrize("scan", [torch.cumsum, torch.cumprod, torch.logcumsumexp])
def test_scans_are_kept(scan):
    x, budget = torch.rand(SIZE, requires_grad=True), lowtide.Budget(extra="min")
    with replay_forced(), budget:
        scan(x, 0).sin().sum().backward()
    assert budget.last.recomputed_ops == 0


def test_a_replay_runs_under_cublas_settings_of_the_first_run():
    matmul, seen = torch.backends.cuda.matmul, []
    names = ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction")

    def settings():
        chosen = [getattr(matmul, name) for name in (*names, "allow_fp16_accumulation")]
        return [*chosen, torch.backends.cuda.preferred_blas_library()]

    def choose(*values):
        for name, value in zip((*names, "allow_fp16_accumulation"), values, strict=False):
            setattr(matmul, name, value)
        torch.backends.cuda.preferred_blas_library(values[-1])

    def spy(compute, *args, **kwargs):
        seen.append(settings())
        return compute(*args, **kwargs)

    usual, x = settings(), torch.randn(64, 64, requires_grad=True)
    with mockcuda.planted(aten.mm.default, spy), warnings.catch_warnings(action="ignore"):
        choose(False, False, True, "cublaslt")
        try:
            y = lowtide.checkpoint(lambda x: (x @ x).sin(), x)
        finally:
            choose(*usual)
        y.sum().backward()
    assert seen[0] == seen[1] != usual == seen[2] == settings()


class Search:
    """Stands for cuDNN's benchmark: each thread times kernels once for each shape."""

    def __init__(self):
        self.chosen = {}

    def __call__(self, compute, x, *args, **kwargs):
        key = threading.get_ident(), x.shape
        if key not in self.chosen:
            torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(300 * MIB))
            self.chosen[key] = 1 + len(self.chosen) * 2**-10
        return compute(x, *args, **kwargs).mul_(self.chosen[key])


@pytest.fixture
def search(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with mockcuda.planted(aten._slow_conv2d_forward.default, Search()):
        yield


def convolutions():
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 1), nn.GELU()) for _ in range(16)))


def test_a_search_is_forgiven_once_for_each_shape_and_leaves_the_plan_alone(search):
    model, budget = convolutions(), lowtide.Budget(extra="40MiB")

    def step(block, width):
        model.zero_grad()
        with block:
            model(torch.randn(8, 8, 64, width)).sum().backward()
        return [it.grad for it in model.parameters()]

    for width in (128, 112):
        with pytest.warns(RuntimeWarning, match="passed its limit"):
            first = outcome(step, budget, width)
        assert budget.last.peak_bytes > 300 * MIB
        for _ in range(2):
            assert peak_of(lambda: step(budget, width)) <= 40 * MIB + 2 * MIB  # noqa: B023
        assert "(planned)" in str(budget.last)
        assert 0 < budget.last.recomputed_ops <= 32
        assert first == outcome(step, contextlib.nullcontext(), width)


def test_a_frozen_convolution_that_always_takes_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    encoder, scale = nn.Conv2d(8, 8, 1).requires_grad_(False), torch.ones((), requires_grad=True)
    budget = lowtide.Budget(extra="40MiB")
    greedy = mockcuda.planted(aten._slow_conv2d_forward.default, lambda *args: Search()(*args))
    with greedy, pytest.raises(lowtide.BudgetError), pytest.warns(RuntimeWarning, match="limit"):
        for _ in range(3):
            with budget:
                (encoder(torch.randn(1, 8, 16, 16)) * scale).sin().sum().backward()


def test_a_search_in_a_frozen_encoder_is_forgiven_at_every_new_shape(search):
    encoder, scale = nn.Conv2d(8, 8, 1).requires_grad_(False), torch.ones((), requires_grad=True)
    budget = lowtide.Budget(extra="40MiB")
    for width in range(16, 20):
        with pytest.warns(RuntimeWarning, match="may have been autotuning"), budget:
            (encoder(torch.randn(1, 8, 16, width)) * scale).sin().sum().backward()


@pytest.mark.parametrize("limit", ["1GiB", "min"])
def test_a_gradient_penalty_is_identical_where_kernels_are_searched_for(limit):
    # Each thread numbers its nodes from zero, so only a new process is a fair comparison.
    program = """if True:
        import contextlib, sys, warnings, lowtide, torch
        warnings.simplefilter("ignore")
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(torch.nn.Conv2d(8, 8, 1) for _ in range(6)).cuda()

        def critic(x):
            for layer in layers:
                x = x + layer(x).tanh() * x.sigmoid()
            return x.mean((1, 2, 3))

        block = lowtide.Budget(extra=sys.argv[1]) if sys.argv[1:] else contextlib.nullcontext()
        for _ in range(3):
            x, real = torch.randn(2, 2, 8, 32, 32, device="cuda")
            with block:
                loss = critic(real).mean()
                score = critic(x.requires_grad_()).sum()
                (slope,) = torch.autograd.grad(score, x, create_graph=True)
                (loss + slope.square().sum()).backward()
        print([it.grad.tolist() for it in layers.parameters()])
    """
    assert run_python("-c", program, limit) == run_python("-c", program)


def test_a_backward_that_makes_a_graph_replays_no_search_on_autograds_thread(search):
    model, x = convolutions()[:3], torch.randn(2, 8, 64, 64, requires_grad=True)
    (expected,), budget = torch.autograd.grad(model(x).sum(), x), lowtide.Budget(extra="min")
    for _ in range(2):
        with replay_forced(), budget:
            (found,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        assert torch.equal(found, expected)


def test_a_checkpoint_outside_a_budget_keeps_what_was_searched_for(search):
    model, x = convolutions()[:2], torch.randn(2, 8, 64, 64, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), x)
    assert torch.equal(torch.autograd.grad(lowtide.checkpoint(model, x).sum(), x)[0], expected[0])


class Tuned(torch.autograd.Function):
    """Takes a large buffer as Triton's autotuner does, in its first so many runs of each half."""

    @staticmethod
    def forward(ctx, x, runs):
        result, ctx.runs = torch.empty_like(x), runs
        Tuned.tune(runs, "forward")
        return result.copy_(x)

    @staticmethod
    def backward(ctx, grad):
        Tuned.tune(ctx.runs, "backward")
        return grad * 1, None

    @staticmethod
    def tune(runs, half):
        if runs[half]:
            runs[half] -= 1
            cache = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
            for _ in range(3):
                cache[:64].zero_()


@pytest.mark.parametrize("half", ["forward", "backward"])
@pytest.mark.parametrize("times", [1, 2])
def test_memory_that_a_custom_function_takes_counts_the_second_time(half, times):
    x, budget = torch.randn(SIZE, requires_grad=True), lowtide.Budget(extra="16MiB")
    runs = {"forward": 0, "backward": 0, half: times}

    def step():
        with budget:
            h = Tuned.apply(x, runs)
            for _ in range(24):
                h = h.sin()
            h.sum().backward()

    with pytest.warns(RuntimeWarning, match="passed its limit"):
        step()
    if times == 1:
        assert max(peak_of(step) for _ in range(3)) <= 16 * MIB
    else:
        with pytest.raises(lowtide.BudgetError) as caught:
            step()
        assert caught.value.floor_bytes > 256 * MIB


def test_a_custom_function_is_held_to_the_limit_although_its_shapes_keep_changing():
    budget = lowtide.Budget(extra="16MiB")

    def step(length):
        with budget:
            x = torch.randn(length, requires_grad=True)
            Tuned.apply(x, {"forward": 1, "backward": 0}).sum().backward()

    for length in (1000, 1001):
        with pytest.warns(RuntimeWarning, match="may have been autotuning"):
            step(length)
    with pytest.raises(lowtide.BudgetError):
        step(1002)


def test_backward_stays_on_autograds_thread_unless_a_replay_needs_ours():
    def threads_of(function, **options):
        x, threads = torch.randn(1, 8, 8, 8, requires_grad=True), set()
        x.register_hook(lambda _: threads.add(threading.get_ident()))
        with lowtide.Budget(extra="min"):
            torch.autograd.grad(function(x).sin().sum(), x, **options)
        assert torch.autograd.is_multithreading_enabled()
        return threads

    ours = {threading.get_ident()}
    assert threads_of(torch.exp) != ours
    assert threads_of(nn.Conv2d(8, 8, 1)) == ours
    assert threads_of(nn.Conv2d(8, 8, 1), create_graph=True) != ours


def test_a_replay_does_not_make_cudnn_reseed_its_dropout(monkeypatch):
    class Generator:
        """Like CUDA's, without the methods that cuDNN's RNNs take for a new seed."""

        def __getattr__(self, name):
            assert name not in ("set_state", "manual_seed", "set_offset")
            return getattr(torch.cuda.default_generators[0], name)

    monkeypatch.setattr(devices.require("cuda"), "generator", Generator())
    through(lambda x: F.dropout(x, 0.5), (64, 64))


def attend(x):
    q = x.view(1, 4, -1, 64).bfloat16()
    return F.dropout(F.scaled_dot_product_attention(q * 2, q, q, dropout_p=0.1), 0.5).sin()


@pytest.mark.parametrize("is_budget", [False, True])
def test_everything_is_kept_while_a_graph_is_captured(is_budget):
    x, budget = torch.randn(2**15, requires_grad=True), lowtide.Budget(extra="min")
    with mockcuda.capturing(), replay_forced(), budget if is_budget else contextlib.nullcontext():
        torch.autograd.grad(lowtide.checkpoint(attend, x).sum(), x)
    if is_budget:
        assert budget.last.recomputed_ops == 0
        assert "captured into a CUDA graph" in str(budget.last)


def test_nothing_from_before_a_capture_is_dropped_inside_it():
    x, budget = torch.randn(SIZE, requires_grad=True), lowtide.Budget(extra="min")
    with replay_forced(), budget:
        h = x * 2
        y = h.sin()
        with mockcuda.capturing():
            del h
            torch.ones(8)
        y.sum().backward()
    assert budget.last.recomputed_ops == 0
    assert torch.equal(x.grad, (x * 2).cos() * 2)


def test_a_captured_write_to_what_forward_has_read_needs_no_copy():
    x, shift = torch.randn(SIZE, requires_grad=True), torch.ones(SIZE)
    with replay_forced(), lowtide.Budget(extra="min"):
        y = (x + shift).sin()
        with mockcuda.capturing():
            shift.mul_(1)
        # The mock runs captured work at once, on the capture's stream.
        torch.cuda.synchronize()
        y.sum().backward()
    assert torch.equal(x.grad, (x + 1).cos())


def run_python(*arguments, **variables):
    command, env = [sys.executable, *arguments], os.environ | variables
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_driver_is_left_for_the_script_to_start(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import mockcuda, torch\nassert mockcuda.driver_calls() == 0\n")
    run_python("-m", "lowtide", "run", "--audit", "--report", tmp_path / "memory.html", script)


def test_the_first_step_leaves_room_for_a_workspace_that_the_user_has_enlarged():
    program = """if True:
        import lowtide, torch
        x, weight = (torch.ones(rows, 64, device="cuda", requires_grad=True) for rows in (8192, 64))
        before = torch.cuda.memory_allocated()
        with lowtide.Budget(extra="64MiB"):
            for _ in range(32):
                x = x.sin()
            (x @ weight).sum().backward()
        assert torch.cuda.max_memory_allocated() - before <= 64 * 2**20
    """
    run_python("-W", "error:lowtide", "-c", program, CUBLAS_WORKSPACE_CONFIG=":4096:8")
