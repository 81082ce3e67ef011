"""Ways in which running an op again could differ from its first run."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import lowtide
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Tower, assert_identical, outcome, replay_forced, state_of, through
from lowtide._torch import describe, norms
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor


def test_autocast_left_on_around_backward():
    def step(block):
        tower, x = Tower(2, 16), torch.randn(8, 16)
        with block:
            h = tower.blocks[0](x)
            with torch.autocast(x.device.type, torch.bfloat16):
                tower(h).backward()
        return state_of(tower)

    assert_identical(step)


def test_private_generators():
    def step(block):
        x = torch.randn(64, requires_grad=True)
        own = torch.Generator(x.device).manual_seed(5)
        with block:
            noisy = x * 2 * torch.rand(64, generator=own) * torch.randn(64)
            loss = (noisy * torch.empty(64).normal_(generator=own)).sin().sum()
            del noisy
            between = torch.rand(3, generator=own)
            loss.backward()
        return x.grad, between, own.get_state()

    assert_identical(step)


@pytest.mark.cpu("mps")
def test_conjugate_and_negative_bits():
    through(lambda x, y: x.conj() * y * x.conj().imag, (6,), (6,), dtype=torch.complex64)
    through(lambda x: torch.fft.ihfft(x).square(), (16,))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_need_the_grad_mode_of_their_first_run(kind):
    through(lambda x: kind(8, 8, 2, dropout=0.3)(x)[0], (5, 3, 8))


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "changed",
    [
        lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        lambda: setting(torch.get_num_threads, torch.set_num_threads, 1),
        lambda: setting(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False),
        lambda: setting(lambda: "highest", torch.set_float32_matmul_precision, "medium"),
    ],
    ids=["default dtype", "threads", "mkldnn", "matmul precision"],
)
def test_settings_that_change_between_forward_and_backward(changed):
    def function(x, weight, square):
        with changed():
            h = nn.functional.conv2d(x, weight) * (torch.arange(30) / 7)
            return h * h.sum() * (square @ square).mean()

    through(function, (8, 16, 32, 32), (16, 16, 3, 3), (128, 128))


@pytest.mark.cpu
def test_denormals_are_flushed_as_they_were():
    def function(x):
        with setting(lambda: False, torch.set_flush_denormal, True):
            return (x * 1e-39 * 1e38).sin()

    through(function, (64, 64))


@pytest.mark.parametrize("size", [8, 256], ids=["copied when read", "copied before the write"])
def test_a_buffer_written_after_it_was_read(size):
    def step(block):
        x, centre = torch.randn(size, size, requires_grad=True), torch.randn(size, size)
        with block:
            h = x * 2
            for _ in range(3):
                h = (h - centre).sin()
                centre.lerp_(h.detach(), 0.5)
            h.sum().backward()
        return x.grad, centre

    assert_identical(step)


def test_a_teacher_updated_between_forward_and_backward():
    def step(block):
        student, teacher = Tower(3, 128), Tower(3, 128).requires_grad_(False)
        x = torch.randn(4, 128)
        with block:
            loss = (student(x) * teacher(x)).sin()
            with torch.no_grad():
                torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.5)
            loss.backward()
        return state_of(student, teacher)

    assert_identical(step)


def test_running_statistics_are_updated_once():
    def step(block):
        net = nn.Sequential(
            nn.Conv1d(4, 4, 1),
            nn.BatchNorm1d(4),
            nn.InstanceNorm1d(4, track_running_stats=True),
            nn.Tanh(),
        )
        mean, variance = torch.zeros(4), torch.ones(4)
        with block:
            h = net(net(torch.randn(6, 4, 5)))
            batch_mean, _ = torch.batch_norm_update_stats(h.detach(), mean, variance, 0.1)
            (h * (batch_mean + mean)[:, None]).sin().sum().backward()
        return state_of(net), mean, variance

    assert_identical(step)


def tracked_in_place(x, weight, bias):
    mean, variance = weight.detach() * 2, bias.detach().exp()
    return F.batch_norm(x, mean, variance, weight, bias, training=True) * (mean + variance)[:, None]


def trained(x, *affine):
    return F.batch_norm(x, None, None, *affine, training=True)


BATCH_NORMS = {
    "contiguous": (trained, True),
    "no weights": (lambda x, *_: trained(x), True),
    "rows": (lambda x, *affine: trained(x.view(-1, 37), *affine), True),
    "channels last": (lambda x, *it: trained(x.view(4, 21, 37, 37).movedim(3, 1), *it), True),
    "transposed": (lambda x, *affine: trained(x.mT, *affine), False),
    "strided weight": (lambda x, weight, _: trained(x, weight.repeat(2)[::2]), False),
    "frozen column": (lambda x, it, _: x * trained(x.detach(), it.detach().view(-1, 1)), False),
    "double": (lambda *tensors: trained(*(it.double() for it in tensors)), False),
    "not finite": (lambda x, *affine: trained(x.log(), *affine).nan_to_num(), False),
    "evaluation": (lambda x, *it: F.batch_norm(x, torch.zeros(37), torch.ones(37), *it), False),
    "tracked in place": (tracked_in_place, False),
}


@pytest.mark.cpu
@pytest.mark.parametrize("case", BATCH_NORMS)
def test_batch_norm_starts_from_its_statistics_only_where_that_is_exact(case, monkeypatch):
    function, is_shortened = BATCH_NORMS[case]
    assert norms.normalizes_exactly()
    calls, scaled = [], norms._scaled
    monkeypatch.setattr(norms, "_scaled", lambda *args: calls.append(1) or scaled(*args))
    through(function, (84, 37, 37), (37,), (37,))
    assert bool(calls) == is_shortened


@pytest.mark.cpu
@pytest.mark.parametrize("skew", [1, 3, 5])
def test_copies_keep_their_alignment(skew):
    def function(matrix):
        vector = torch.from_numpy(np.random.rand(1000 + skew).astype(np.float32)[skew:])
        return (matrix @ vector) * matrix[0].dot(vector)

    through(function, (7, 1000))


def test_out_arguments_foreach_ops_and_resizing():
    def function(x):
        fixed = x.detach()
        exact, grown, resized = torch.empty_like(fixed), torch.empty(0), fixed[0] + 1
        torch.add(fixed, 1, out=exact)
        torch.mm(fixed, fixed, out=grown)
        values, indices = torch.empty(4), torch.empty(4, dtype=torch.long)
        torch.max(fixed, 0, out=(values, indices))
        torch._foreach_mul_([exact, values], 3)
        scale = resized.cos()
        resized.resize_(4, 4).fill_(2)
        return x * exact * grown.sin() * values * indices * resized * scale

    through(function, (4, 4))


@pytest.mark.cpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sparse.mm(x.relu().to_sparse(), x),
        lambda x: x.to_mkldnn().relu().to_dense(),
        lambda x: torch.nested.as_nested_tensor([x[:2], x[1:]], layout=torch.jagged).sin().values(),
        lambda x: x + torch._efficientzerotensor(4, 4) * x,
        lambda x: x * torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.qint8).dequantize(),
        lambda x: x * torch.ones(4, device="meta").sin().numel(),
    ],
    ids=["sparse", "mkldnn", "jagged", "zero", "quantized", "meta"],
)
def test_tensors_without_an_ordinary_storage(function):
    through(function, (4, 4))


def test_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    def step(block):
        pair = TwoTensor(torch.randn(4, 4), torch.randn(4, 4)).requires_grad_()
        x = torch.randn(4, 4, requires_grad=True)
        with block:
            ((pair * 2).sin() @ pair).sum().backward()
            ((x * 2).as_subclass(Tagged).sin().as_subclass(torch.Tensor) * 2).sin().sum().backward()
        return pair.grad.a, pair.grad.b, x.grad

    assert_identical(step)


@pytest.mark.parametrize("trusted", [False, True])
def test_custom_ops_run_once_unless_they_are_trusted(trusted, monkeypatch):
    name, calls = f"lowtide_test::triple_{trusted}".lower(), []
    monkeypatch.setattr(describe, "TRUSTED_OPS", {name} if trusted else set())

    @torch.library.custom_op(name, mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * 3

    triple.register_autograd(lambda ctx, grad: grad * 3)
    through(lambda x: triple(x).sin() + 1, (8,))
    assert len(calls) == (3 if trusted else 2)


@pytest.mark.cpu
def test_what_a_collective_touches_is_kept(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        x = torch.randn(64, requires_grad=True)
        with replay_forced(), lowtide.Budget("min") as budget:
            h = x * 2
            torch.distributed.all_reduce(h.detach())
            loss = h.sin().sum()
            del h
            loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert budget.last.recomputed_ops == 0
    assert torch.equal(x.grad, (x * 2).cos() * 2)


@pytest.mark.cpu("mps")
def test_an_argument_passed_twice_stays_one_object():
    def function(x):
        with torch.no_grad():
            attended, _ = nn.MultiheadAttention(16, 2, batch_first=True).eval()(x, x, x)
        return x * attended

    through(function, (2, 5, 16))


def test_a_forward_that_reads_a_gradient_that_backward_adds_to():
    def step(block):
        x, weight = torch.randn(2**15, requires_grad=True), torch.randn(2**15, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        with block:
            h = x
            for _ in range(40):
                h = (h + weight.grad).sin()
            (h.sum() + (weight * 2).sum()).backward()
        return x.grad, weight.grad

    assert_identical(step)


def test_data_dependent_shapes():
    through(lambda x: x[x > 0].exp().cumsum(0) * x[(x < 0).nonzero()[:, 0]].sum(), (50,))


def test_a_static_cache_written_in_place():
    def step(block):
        project, cache = nn.Linear(256, 256), torch.zeros(96, 256)
        with block:
            losses = []
            for start in range(0, 96, 32):
                keys = project(torch.randn(32, 256))
                cache[start : start + 32] = keys.detach()
                losses.append((keys @ (cache + 1).T).softmax(-1).square().sum())
            sum(losses).backward()
        return state_of(project), cache

    assert_identical(step)


def test_retained_graphs_and_double_backward():
    def step(block):
        tower, x = Tower(3, 8), torch.randn(5, 8, requires_grad=True)
        with block:
            loss = tower(x)
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            loss.backward(retain_graph=True)
            (loss + slope.square().sum()).backward()
        return x.grad, state_of(tower)

    assert_identical(step)


@pytest.mark.parametrize("later", ["same budget", "another budget", "no budget"])
def test_a_graph_outlives_its_block(later):
    def step(block):
        tower = Tower(3, 8)
        losses = []
        for _ in range(2):
            with block:
                losses.append(tower(torch.randn(5, 8)))
        is_plain = isinstance(block, contextlib.nullcontext)
        blocks = {"same budget": block, "another budget": lowtide.Budget("min")}
        with contextlib.nullcontext() if is_plain else blocks.get(later, contextlib.nullcontext()):
            (losses[0] * losses[1]).backward()
        return state_of(tower)

    assert_identical(step, replays=later == "same budget")


def test_saved_tensors_can_be_read_outside_backward():
    x = torch.randn(8, requires_grad=True)
    with replay_forced(), lowtide.Budget("min") as budget:
        loss = (x * 2).sin()
        loss = loss + 1
        assert torch.equal(loss.grad_fn.next_functions[0][0]._saved_self, x * 2)
    assert budget.last.recomputed_ops == 1


def test_user_code_and_hooks_run_once():
    def step(block):
        tower, calls = Tower(2, 8), []
        tower.blocks[0].register_forward_hook(lambda *_: calls.append("forward"))
        tower.blocks[1].register_full_backward_hook(lambda *_: calls.append("backward"))
        tower.blocks[0].up.weight.register_hook(lambda grad: (calls.append("grad"), grad * 2)[1])
        with block:
            tower.train_on(torch.randn(5, 8))
        return state_of(tower), calls

    assert_identical(step)


def test_a_default_device_context_and_anomaly_mode():
    def step(block):
        tower = Tower(2, 8)
        with (
            torch.device(torch.get_default_device()),
            torch.autograd.set_detect_anomaly(True),
            block,
        ):
            tower.train_on(torch.randn(5, 8))
        return state_of(tower)

    assert_identical(step)


def test_threads_have_their_own_tapes():
    def train(tower, x, block):
        for _ in range(10):
            with block:
                tower.train_on(x)

    def step(make_block):
        towers, x = [Tower(3, 16, dropout=0.0) for _ in range(3)], torch.randn(32, 16)
        with ThreadPoolExecutor(3) as pool:
            for future in [pool.submit(train, tower, x, make_block()) for tower in towers]:
                future.result()
        return state_of(*towers)

    with replay_forced():
        assert outcome(step, lambda: lowtide.Budget("min")) == outcome(step, contextlib.nullcontext)


@pytest.mark.cpu
def test_an_error_names_this_steps_line_and_not_that_of_an_earlier_one_like_it():
    array, weight = np.ones((1024, 256), "f"), torch.ones(256, requires_grad=True)
    budget = lowtide.Budget(extra="min")

    def earlier(x):
        return F.silu(x)

    def later(x):
        return F.silu(x)

    def step(activation, change=0):
        with budget:
            h = weight * 2 + activation(torch.from_numpy(array))
            for _ in range(12):
                h = h.sin()
            array[:] += change
            h.sum().backward()

    for _ in range(4):
        step(earlier)
    with pytest.raises(lowtide.ReplayError, match=rf"silu.*:{later.__code__.co_firstlineno + 1}\b"):
        step(later, change=1)
