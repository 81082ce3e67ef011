"""`Budget.attach`: steps that the user's code does not mark."""

import contextlib
import copy
import functools
import gc
import pickle
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import lowtide
import numpy as np
import pytest
import torch
from harness import DEVICE, MIB, Plain, Tower, outcome, peak_of, replay_forced, state_of
from lowtide._engine import session
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.usefixtures("small_workspaces")


def is_off():
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return torch._C._len_torch_dispatch_stack() == 0 and hooks is None


def assert_identical_when_attached(train):
    """`train(model)` returns tensors."""
    budget = lowtide.Budget(extra="min")

    def step(attach):
        model = Tower(3)
        with attach(model):
            return train(model), state_of(model)

    plain = Plain(step, contextlib.nullcontext)
    with replay_forced():
        plain.assert_matches(outcome(step, budget.attach))
    assert budget.last.recomputed_ops > 0


def test_each_step_holds_the_limit_until_it_is_removed(request):
    tower, x, budget = Tower(), torch.randn(2048, 64), lowtide.Budget(extra=16 * MIB)
    call, handle = nn.Module.__call__, budget.attach(tower)
    request.addfinalizer(handle.remove)
    for _ in range(3):
        assert peak_of(lambda: tower.train_on(x)) <= 16 * MIB
        assert is_off()
    assert "(planned)" in str(budget.last)
    handle.remove(), handle.remove()
    assert nn.Module.__call__ is call
    assert peak_of(lambda: tower.train_on(x)) > 40 * MIB


def test_code_between_the_calls_of_a_step_is_seen():
    def train(model):
        h = torch.randn(64, 64)
        for block in model.blocks:
            h = block(h)
            h += 1
        nn.MSELoss()(h, h.detach().sin()).backward()

    assert_identical_when_attached(train)


def test_a_gan_with_a_gradient_penalty():
    def train(model):
        generator, critic = model.blocks[0], model.blocks[1]
        optimizers = [torch.optim.SGD(it.parameters(), 0.1) for it in (generator, critic)]
        for _ in range(3):
            fake, real = generator(torch.randn(32, 64)), torch.randn(32, 64, requires_grad=True)
            (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
            (critic(fake.detach()).mean() + slope.square().mean()).backward()
            optimizers[1].step()
            critic(fake).mean().backward()
            optimizers[0].step()
        assert is_off()

    assert_identical_when_attached(train)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_a_step_may_open_inside_the_users_own_contexts():
    def train(model):
        with torch.autograd.graph.save_on_cpu(), Passing(), torch.autocast(DEVICE):
            h = model.blocks[0](torch.randn(64, 64))
        h = torch.utils.checkpoint.checkpoint(model.blocks[1], h, use_reentrant=False)
        loss = lowtide.checkpoint(model.blocks[2], h).sum()
        with Passing():
            loss.backward()
        assert is_off()

    assert_identical_when_attached(train)


def test_evaluation_and_other_models_are_left_alone():
    tower, other, budget = Tower(1), Tower(1), lowtide.Budget(extra="min")
    states = []
    for model in (tower, other):
        model.blocks[0].register_forward_hook(lambda *_: states.append(is_off()))
    with budget.attach(tower):
        for context in (torch.no_grad, torch.inference_mode):
            with context():
                tower(torch.randn(8, 64))
        other.train_on(torch.randn(8, 64))
        tower.requires_grad_(False)(torch.randn(8, 64))
        torch.func.grad(tower)(torch.randn(8, 64))
    assert states == [True] * 5
    assert budget.last is None


def test_evaluation_without_no_grad_leaks_nothing_and_is_no_step():
    tower, x, budget = Tower(2), torch.randn(8, 64), lowtide.Budget(extra="min")
    with budget.attach(tower):
        counts = []
        for _ in range(30):
            output = tower(x)
            counts.append(session.recorder().record_count())
        assert max(counts) <= 2 * counts[0]
        assert budget.last is None
        del output
        with torch.no_grad():
            tower(x)
        assert is_off()


def test_a_retained_graph_ends_its_step_at_the_next_call():
    tower, x, budget = Tower(2), torch.randn(256, 64), lowtide.Budget(extra="min")
    with budget.attach(tower):
        for _ in range(2):
            loss = tower(x)
            loss.backward(retain_graph=True)
        assert budget.last.recomputed_ops > 0


def test_the_optimizer_is_not_limited_after_a_retained_graph():
    layer = nn.Linear(512, 512)
    optimizer = torch.optim.Adam(layer.parameters())
    with warnings.catch_warnings(action="ignore"), lowtide.Budget(extra=1.5 * MIB).attach(layer):
        for _ in range(2):
            loss = layer(torch.randn(1, 512)).sin().sum()
            loss.backward(retain_graph=True)
            optimizer.step()
    assert optimizer.state[layer.weight]["step"] == 2


@pytest.mark.cpu
def test_a_step_left_open_on_another_thread_blocks_nobody():
    tower, x, budget = Tower(2), torch.randn(256, 64), lowtide.Budget(extra="min")
    with budget.attach(tower), ThreadPoolExecutor(1) as pool:
        pool.submit(tower, x).result()
        tower.train_on(x)
        assert budget.last.recomputed_ops > 0
    gc.collect()
    assert is_off()


@pytest.mark.cpu
def test_a_model_can_be_exported_while_a_step_is_open():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with lowtide.Budget(extra="min").attach(layer):
        expected = layer(x)
        assert torch.equal(torch.export.export(layer, (x,)).module()(x), expected)


def test_errors_close_the_step():
    tower, x = Tower(), torch.randn(2048, 64)
    with lowtide.Budget(extra=MIB).attach(tower):
        with pytest.raises(RuntimeError, match="normalized_shape"):
            tower(x[:, :5])
        assert is_off()
        with pytest.raises(lowtide.BudgetError):
            tower.train_on(x)
        assert is_off()
        tower.train_on(x[:4])


def test_a_marked_block_takes_precedence():
    tower, x = Tower(1), torch.randn(8, 64)
    attached, marked = lowtide.Budget(extra="min"), lowtide.Budget(extra="min")
    with attached.attach(tower):
        tower(x)
        with marked:
            tower.train_on(x)
    assert attached.last is None
    assert marked.last.peak_bytes > 0


def test_the_model_is_not_changed():
    tower = Tower(1)
    before = pickle.dumps(tower.blocks[0].drop), set(vars(tower))
    with lowtide.Budget().attach(tower):
        assert (pickle.dumps(tower.blocks[0].drop), set(vars(copy.deepcopy(tower)))) == before
    with pytest.raises(TypeError, match="Module, not dict"):
        lowtide.Budget().attach({})


def test_chunks_find_the_attached_budget():
    tower, budget = Tower(2), lowtide.Budget(extra=4 * MIB)
    chunked = lowtide.chunked(lambda x: tower.blocks[1](tower.blocks[0](x)), "auto")
    with budget.attach(tower):
        chunked(torch.randn(1024, 64)).std().backward()
    assert chunked.last.chunks > 2
    assert budget.last.peak_bytes <= 4 * MIB


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("has_grad", "summed", "most_kept"),
    [(False, torch.sum, 2), (False, lambda y: y.repeat(1, 8), 3), (True, torch.argmax, 2)],
    ids=["small", "large", "without no_grad"],
)
def test_batches_from_outside_are_not_kept_for_a_running_total(has_grad, summed, most_kept):
    model, batches = nn.Linear(1024, 16), []
    with lowtide.Budget().attach(model):
        held, total = model(torch.randn(1, 1024)).sin(), 0
        with torch.set_grad_enabled(has_grad):
            for _ in range(20):
                array = np.ones((256, 1024), "f")
                batches.append(weakref.ref(array))
                total += summed(model(torch.from_numpy(array)))
        assert sum(it() is not None for it in batches) <= most_kept
    assert held.requires_grad


@pytest.mark.cpu
@pytest.mark.parametrize("is_embedded", [False, True])
def test_batches_that_need_no_gradients_are_not_kept_for_a_running_total(is_embedded):
    model, batches = nn.Linear(1024, 16), []
    embed = nn.Linear(1024, 16).requires_grad_(False) if is_embedded else lambda x: x
    with lowtide.Budget().attach(model):
        held, total = model(torch.randn(1, 1024)).sin(), 0
        for _ in range(20):
            array = np.ones((256, 1024), "f")
            batches.append(weakref.ref(array))
            total += embed(torch.from_numpy(array)).mean(0)
        assert sum(it() is not None for it in batches) <= 2
    assert held.requires_grad


@pytest.mark.cpu
def test_nor_are_they_kept_for_a_total_inside_a_module():
    class Meter(nn.Module):
        total = 0

        def forward(self, x):
            self.total = self.total + x.mean(0)

    model, meter, batches = nn.Linear(1024, 16), Meter(), []
    with lowtide.Budget().attach(model):
        held = model(torch.randn(1, 1024)).sin()
        for _ in range(20):
            array = np.ones((256, 1024), "f")
            batches.append(weakref.ref(array))
            meter(torch.from_numpy(array))
        assert sum(it() is not None for it in batches) <= 2
    assert held.requires_grad


def test_a_frozen_model_that_is_called_second_keeps_nothing_for_each_block():
    class Frozen(nn.ModuleList):
        def forward(self, x):
            return functools.reduce(lambda h, block: h + block(h) / 48, self, x)

    blocks = (nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 256)) for _ in range(48))
    teacher, student = Frozen(blocks).requires_grad_(False), nn.Linear(256, 256)
    x = torch.randn(1024, 256)
    with lowtide.Budget(extra="min").attach(student):
        assert peak_of(lambda: (student(x) * teacher(x)).sum().backward()) < 10 * MIB


def test_a_step_goes_on_after_a_long_loop_that_saves_nothing():
    def train(model):
        x = torch.randn(256, 64)
        first, walk = model(x), torch.zeros(())
        with torch.no_grad():
            for _ in range(17_000):
                walk = walk + 1e-4
        (first + model(x * walk)).backward()

    assert_identical_when_attached(train)


def test_another_models_layers_do_not_each_walk_the_attached_one(monkeypatch):
    student, teacher = (nn.Sequential(*(nn.Linear(4, 4) for _ in range(50))) for _ in range(2))
    walks, modules = [], student.modules
    monkeypatch.setattr(student, "modules", lambda: walks.append(1) or modules())
    with lowtide.Budget().attach(student):
        for _ in range(3):
            teacher(torch.ones(4))
    assert len(walks) == 3


def test_a_part_that_was_called_before_it_was_added_is_covered():
    model, head, budget = nn.ModuleDict(), nn.Linear(4, 4), lowtide.Budget()
    with budget.attach(model):
        head(torch.ones(4))
        model["head"] = head
        head(torch.ones(4)).sum().backward()
    assert budget.last is not None


@pytest.mark.skipif(DEVICE != "cpu", reason="it is the same on any device")
def test_a_program_that_never_removes_it_ends_quietly():
    program = "import torch, lowtide; model = torch.nn.Linear(4, 4); lowtide.Budget().attach(model)"
    program += "; model(torch.ones(4)).sum().backward()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
