"""Ways in which a dispatch mode or saved-tensor hooks change a step, with nothing dropped."""

import contextlib
import functools
import os
import subprocess
import sys

import lowtide
import pytest
import torch
from harness import (
    MIB,
    Plain,
    Tower,
    assert_identical,
    inside,
    needs_triton,
    outcome,
    peak_of,
    replay_forced,
    state_of,
    through,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils import checkpoint as torch_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("small_workspaces")
needs_hooks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the hooks")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.prod(),
        lambda x: -x.max(),
        lambda x: -x.median(),
        lambda x: x.masked_fill(x > 0, x[0, 0]),
    ],
)
def test_derivative_formulas_take_their_plain_path(function):
    through(function, (9, 7))


def test_gradients_accumulate_in_place():
    weight, x = torch.randn(1024, 1024, requires_grad=True), torch.randn(2, 1024)

    def train():
        (x @ weight @ weight @ weight).sum().backward()
        weight.grad = None

    assert peak_of(inside(lowtide.Budget(extra="1GiB"), train)) <= peak_of(train) + 2**16


def test_only_our_mode_leaves_the_stack_for_backward():
    class Spy(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.seen = []

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.randn(8, requires_grad=True)
    with replay_forced(), Spy() as outer, lowtide.Budget("min"), Spy() as inner:
        (x * 2).sin().sum().backward()
    for spy in (outer, inner):
        assert spy.seen.count(torch.ops.aten.cos.default) == 1
        assert spy.seen.count(torch.ops.aten.mul.Tensor) == 3


@pytest.mark.cpu("mps")
def test_kernels_can_conjugate_lazily():
    through(torch.linalg.pinv, (5, 4), dtype=torch.complex64)


@pytest.mark.cpu("mps")
@pytest.mark.parametrize("op", [torch.linalg.svdvals, torch.linalg.eigvalsh, torch.linalg.cond])
def test_composite_ops_keep_their_algorithm(op):
    through(lambda x: x * op(x.detach() @ x.detach().T), (40, 40))


def test_weighted_and_smoothed_cross_entropy_keeps_its_formula():
    def function(x):
        targets, weight = torch.randint(50, (20, 999)), torch.rand(50)
        targets[:, ::7] = -100
        losses = [
            nn.functional.cross_entropy(x, target, weight, label_smoothing=0.1)
            for target in targets
        ]
        return torch.stack(losses)

    through(function, (999, 50))


def test_autocast_reaches_inside_kernels():
    def function(x, y, weight):
        with torch.autocast(x.device.type, torch.bfloat16):
            return nn.functional.bilinear(x, y, weight).sum() + torch.cdist(x, y)

    through(function, (30, 6), (30, 6), (4, 6, 6))


@torch.library.custom_op("lowtide_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.mT + torch.func.grad(lambda it: it.sin().sum())(x).sum()


@needs_hooks
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["einsum", "encoder", "custom op"])
def test_autocast_and_transforms_reach_the_ops_inside_any_op(name, mode):
    teacher = {
        "einsum": lambda x: torch.einsum("bid,bjd->bij", x, x),
        "encoder": nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval(),
        "custom op": gram,
    }[name]

    def function(x):
        with torch.autocast(x.device.type, torch.bfloat16), mode():
            target = teacher(x.detach())
        return x * target.clone()

    through(function, (4, 16, 16))


@pytest.mark.cpu
@pytest.mark.parametrize("key", ["Autograd", "AutocastCPU"])
def test_a_kernel_that_only_redispatches_runs_once(key):
    library = torch.library.Library(f"lowtide_{key.lower()}", "DEF")
    library.define("copy(Tensor x) -> Tensor")
    library.impl("copy", torch.clone, "CPU")
    op = getattr(torch.ops, library.ns).copy.default
    below = torch._C._after_ADInplaceOrView_keyset
    library.impl("copy", lambda keys, x: op.redispatch(keys & below, x * 2), key, with_keyset=True)

    def function(x):
        with torch.autocast("cpu"):
            return x * op(x.detach())

    through(function, (8,))
    library._destroy()


@needs_hooks
@pytest.mark.cpu
@pytest.mark.parametrize("falls_through", [False, True])
@pytest.mark.parametrize("key", ["Autograd", "AutocastCPU"])
def test_a_key_that_an_op_has_passed_reaches_the_ops_inside_it(key, falls_through):
    library = torch.library.Library("lowtide_passed", "FRAGMENT")
    name = f"{key}_{falls_through}".lower()
    library.define(f"{name}(Tensor[] xs) -> Tensor")
    library.impl(name, lambda xs: (xs[0] @ xs[0]).tanh(), "CPU")
    op, below = getattr(torch.ops.lowtide_passed, name).default, torch._C._after_autograd_keyset
    if falls_through:
        library.impl(name, torch.library.fallthrough_kernel, key)
    else:
        library.impl(name, lambda keys, xs: op.redispatch(keys & below, xs), key, with_keyset=True)

    def function(x):
        with torch.autocast("cpu"):
            return x * op([x if key == "Autograd" else x.detach()])

    through(function, (8, 8))
    library._destroy()


@pytest.mark.parametrize("is_built_inside", [False, True])
def test_a_table_of_overrides_finds_the_methods_that_are_wrapped(is_built_inside):
    class Handled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return answers.get(func)

    def table():
        return {torch.Tensor.numpy: 1, torch.Tensor.data_ptr: 2, torch.Tensor.__dlpack__: 3}

    def ask():
        return x.numpy(), torch.Tensor.data_ptr(x), x.__dlpack__()

    x, answers = torch.ones(2).as_subclass(Handled), table()
    with lowtide.Budget():
        answers = table() if is_built_inside else answers
        assert ask() == (1, 2, 3)
    assert ask() == (1, 2, 3)


def test_the_engine_may_be_given_keywords():
    x = torch.zeros(2, requires_grad=True)
    options = {"keep_graph": False, "create_graph": False, "accumulate_grad": True}
    with lowtide.Budget():
        torch.autograd._engine_run_backward((x.sin(),), grad_tensors=(torch.ones(2),), **options)
    assert x.grad.tolist() == [1, 1]


@pytest.mark.cpu
def test_autocast_under_a_mode_that_lies_beneath_the_budget():
    def function(x, y, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return nn.functional.bilinear(x, y, weight)

    with FlopCounterMode(display=False):
        through(function, (30, 6), (30, 6), (4, 6, 6))


def test_a_frozen_teacher_under_no_grad_keeps_nothing_for_each_block():
    blocks = [nn.Sequential(nn.Linear(256, 64), nn.Linear(64, 256)) for _ in range(48)]
    student, x = nn.Linear(256, 256), torch.randn(1024, 256)

    def train():
        y = student(x)
        with torch.no_grad():
            target = functools.reduce(lambda h, block: h + block(h) / 48, blocks, x)
        (y * target).sum().backward()

    assert peak_of(inside(lowtide.Budget(extra="min"), train)) < 10 * MIB


@needs_hooks
@pytest.mark.parametrize("shapes", [((16, 3, 3), (1, 3, 1000)), ((5, 1, 300), (1, 300, 7))])
def test_a_broadcast_product_keeps_its_kernel(shapes):
    through(lambda x, y: x @ y.detach(), *shapes)


@needs_hooks
def test_a_backward_that_is_entered_through_the_engine_keeps_its_formulas():
    def step(block):
        x = torch.randn(512, 64, requires_grad=True)
        with block:
            loss = (1 + 0.1 * x).prod(1).sum()
            engine = torch.autograd.Variable._execution_engine
            engine.run_backward((loss,), (torch.ones(()),), False, False, (), True, True)
        return x.grad

    assert_identical(step)


@pytest.mark.cpu
def test_without_the_hooks_known_ops_keep_their_bits_and_other_threads_are_safe():
    program = """if True:
        import threading, lowtide, torch, torch.nn.functional as F

        x, labels, stop = torch.randn(40, 40, requires_grad=True), torch.randint(40, (40,)), []

        def evaluate():
            while not stop:
                F.cross_entropy(x.detach(), labels)

        def step():
            with torch.autocast("cpu", torch.bfloat16):
                y = F.bilinear(x, x, x[None]) * torch.linalg.svdvals(x.detach())
            return torch.autograd.grad(y.sum(), x)[0]

        expected, budget = step(), lowtide.Budget()
        threading.Thread(target=evaluate).start()
        try:
            for _ in range(100):
                with budget:
                    assert torch.equal(step(), expected)
        finally:
            stop.append(True)
    """
    env = os.environ | {"LOWTIDE_NO_HOOK": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.cpu
def test_a_graph_that_is_traced_inside_a_step_takes_no_saved_tensor_for_a_constant():
    layer = nn.Linear(4, 4)
    example, other = torch.randn(2, 4, 4).unbind()

    def forces(x):
        return torch.autograd.grad(layer(x).tanh().sum(), x)[0]

    with lowtide.Budget():
        graph = make_fx(forces)(example.requires_grad_())
    assert torch.equal(graph(other.requires_grad_()), forces(other))


def test_plans_allow_for_the_peak_of_linear_under_a_mode():
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))

    def train():
        x = torch.ones(64, 64, 64)
        for layer in layers:
            x = layer(x.transpose(0, 1)).tanh()
        x.sum().backward()

    limit = peak_of(train) // 2
    budget = lowtide.Budget(extra=limit)
    assert max(peak_of(inside(budget, train)) for _ in range(3)) <= limit


@needs_triton
@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_code_still_runs_compiled(frozen):
    torch._dynamo.reset()
    compiled = torch.compile(lambda net, x: net(x), fullgraph=True)

    def step(block):
        net = nn.Sequential(nn.Conv1d(4, 8, 1), nn.GELU(), nn.Linear(16, 16), nn.SiLU())
        x = torch.randn(2, 4, 16, requires_grad=True)
        with block:
            h = x.sin()
            with torch.set_grad_enabled(not frozen):
                y = compiled(net, h)
            (y * h.sum()).sin().sum().backward()
        return x.grad, state_of(net)

    assert_identical(step)


@pytest.mark.parametrize("victim", ["activation", "weight", "input"])
def test_the_in_place_error_still_fires(victim):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    with replay_forced(), lowtide.Budget("min"):
        activation = layer(x).sigmoid()
        loss = activation.sum()
        with torch.no_grad():
            {"activation": activation, "weight": layer.weight, "input": x}[victim].add_(1)
        del activation
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_written_after_it_is_saved_gives_its_latest_bytes():
    def write_through_data(x):
        h = x.exp()
        h.data.mul_(3)
        return h.cos()

    through(write_through_data, (6, 6))
    through(lambda x: nn.functional.rrelu(x, training=True), (6, 6))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms_run_inside(transform):
    through(lambda x: transform(lambda t: t.sin().square().sum())(x), (5,))


def test_vmap_and_inference_mode_run_inside():
    def function(x):
        with torch.inference_mode():
            scale = x.detach().reshape(-1).softmax(0).view_as(x)
        return torch.vmap(lambda row: row.sin() @ row)(x * scale.clone())

    through(function, (5, 4))


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": functools.partial(
                torch_checkpoint.create_selective_checkpoint_contexts,
                [torch.ops.aten.addmm.default],
            ),
        },
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
def test_torch_checkpoints_run_inside(options):
    def train(tower, x):
        for index, block in enumerate(tower.blocks):
            x = torch_checkpoint.checkpoint(block, x, **options) if index % 2 else block(x)
        x.square().mean().backward()

    def step(block):
        tower = Tower(4, 8)
        inside(block, train, tower, torch.randn(5, 8))()
        return state_of(tower)

    assert_identical(step)
    tower, x = Tower(12), torch.randn(2048, 64)
    budget = lowtide.Budget(extra=26 * MIB)
    assert max(peak_of(inside(budget, train, tower, x)) for _ in range(3)) <= 26 * MIB


@pytest.mark.cpu
@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.quantile(0.3, dim=0),
        lambda x: nn.functional.ctc_loss(
            x.log_softmax(-1), torch.ones(3, 2, dtype=torch.long), *torch.tensor([[9] * 3, [2] * 3])
        ),
    ],
    ids=["quantile", "ctc"],
)
def test_a_torch_checkpoint_saves_the_same_tensors_in_both_its_runs(op):
    through(lambda x: torch_checkpoint.checkpoint(op, x, use_reentrant=False), (9, 3, 6))


@pytest.mark.parametrize("tool", [lowtide.Budget, lowtide.audit])
def test_subclasses_can_be_constructed(tool):
    class Sub(torch.Tensor):
        pass

    x = torch.ones(2, device="cpu")
    with tool():
        made = [Sub(x), Sub([1.0, 1.0]), Sub(2).fill_(1)]
    assert [(type(it), it.tolist()) for it in made] == [(Sub, [1, 1])] * 3


@pytest.mark.parametrize("is_attached", [False, True])
def test_per_sample_gradients(is_attached):
    """Their weights are of a subclass that refuses nearly every question."""

    def step(block):
        model, x = (
            nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)),
            torch.randn(32, 64),
        )
        with block(model):
            call_for_per_sample_grads(model, batch_size=32)(x).sin().sum().backward()
        return [weight.grad_sample for weight in model.parameters()]

    budget = lowtide.Budget(extra="min")
    with replay_forced():
        found = outcome(step, budget.attach if is_attached else lambda _: budget)
    Plain(step, contextlib.nullcontext).assert_matches(found)


def test_higher_order_ops_run_inside():
    through(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), (6,))


def test_a_custom_function_gets_back_the_objects_that_it_saved():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            x.scale = 3
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            assert isinstance(weight, nn.Parameter)
            weight.grad = grad * x * x.scale * weight.scale
            return grad * weight, None

    def step(block):
        x, weight = torch.randn(8, requires_grad=True), nn.Parameter(torch.randn(8))
        weight.scale = 0.5
        with block:
            loss = Fused.apply(x.sin() * 2, weight).sum()
        with block:
            loss.backward()
        return x.grad, weight.grad

    assert_identical(step)


@pytest.mark.parametrize("hooks_outside", [False, True])
def test_the_users_own_saved_tensor_hooks_stay_in_charge(hooks_outside):
    def step(block):
        tower, packed = Tower(2, 8), []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: (packed.append(1), (tensor.half(), tensor.dtype))[1],
            lambda pair: pair[0].to(pair[1]),
        )
        with contextlib.ExitStack() as stack:
            for context in (hooks, block) if hooks_outside else (block, hooks):
                stack.enter_context(context)
            tower.train_on(torch.randn(5, 8))
        return state_of(tower), len(packed)

    assert_identical(step, replays=False)


def rounding_products(func, args):
    is_product = func in (torch.mm, torch.ops.aten.mm.default)
    return [it.bfloat16().float() for it in args] if is_product else args


class RoundingMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*rounding_products(func, args), **(kwargs or {}))


class RoundingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, rounding_products(func, args), kwargs)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", [lambda: lowtide.Budget("min"), lowtide.audit, lowtide.profile])
@pytest.mark.parametrize("as_mode", [False, True])
def test_overrides_do_not_see_ops_that_come_from_cpp(tool, as_mode):
    x, weight = torch.randn(16, 16), torch.randn(16, 16, requires_grad=True)
    traced = torch.jit._trace.trace(lambda x, weight: (x @ weight).tanh() @ weight, (x, x))

    def gradient(block):
        with replay_forced(), block:
            with RoundingMode() if as_mode else contextlib.nullcontext():
                result = traced(x if as_mode else x.as_subclass(RoundingTensor), weight)
            return torch.autograd.grad(result.as_subclass(torch.Tensor).sum(), weight)[0]

    found, expected = gradient(tool()), gradient(contextlib.nullcontext())
    assert type(found) is type(expected)
    assert torch.equal(found, expected)


def test_a_backward_that_begins_to_save_tensors_after_a_plan_was_made():
    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, differentiates):
            ctx.differentiates = differentiates
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            [x] = ctx.saved_tensors
            if not ctx.differentiates:
                return gradient * x.cos(), None
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return *torch.autograd.grad(x.sin(), x, gradient), None

    def train(block):
        torch.manual_seed(0)
        tower, x = Tower(3), torch.randn(256, 64, requires_grad=True)
        for step in range(5):
            with block:
                tower.train_on(Nested.apply(x * 2, step > 2))
        return x.grad

    budget = lowtide.Budget(extra="min")
    assert torch.equal(train(budget), train(contextlib.nullcontext()))
    assert budget.last.recomputed_ops > 0


@pytest.mark.cpu
def test_dynamo_may_be_imported_and_trace_a_constructor_inside_a_step():
    program = """if True:
        import torch, lowtide

        # On 2.11, a constructor breaks the graph in a plain run too.
        is_new = torch.__version__ >= "2.12"

        class Tagged(torch.Tensor):
            @staticmethod
            def __new__(cls, data):
                return super().__new__(cls, data)

        def run():
            torch.compiler.reset()
            cosine = torch.compile(lambda x: Tagged(x).cos(), backend="eager", fullgraph=is_new)
            return cosine(torch.zeros(2)).tolist()

        with lowtide.Budget():
            print(run())
        print(run())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[1.0, 1.0]\n" * 2, done.stderr
