"""`lowtide.chunked` against the full batch, and against its chunks run one after the other."""

import collections
import contextlib
import copy
import dataclasses
import functools
import pickle

import lowtide
import pytest
import torch
from harness import DEVICE, MIB, ON_CPU, Block, inside, outcome, peak_of, state_of
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("small_workspaces")
needs_float64 = pytest.mark.skipif(DEVICE == "mps", reason="MPS has no float64")


def encoder(depth=6, width=64, dropout=0.0):
    return nn.Sequential(*(Block(width, dropout) for _ in range(depth)), nn.Linear(width, 8))


def gradients(loss, *weights):
    return torch.cat([it.flatten() for it in torch.autograd.grad(loss, weights)])


def one_by_one(fn, size):
    return lambda x: torch.cat([fn(part) for part in x.split(size)])


def pca_loss(z, k=6):
    z = z - z.mean(0)
    return (z @ torch.linalg.svd(z, full_matrices=False).Vh[:k].T).abs().mean()


def contrastive(a, b, heat):
    scores = heat * F.normalize(a) @ F.normalize(b).T
    return F.cross_entropy(scores, torch.arange(len(a)))


@needs_float64
def test_pca_matches_the_full_batch():
    net = nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 160, bias=False)).double()
    x = torch.randn(128, 200, dtype=torch.double)
    expected = gradients(pca_loss(net(x), 16), *net.parameters())
    found = gradients(pca_loss(lowtide.chunked(net, size=64)(x), 16), *net.parameters())
    assert (found - expected).norm() < 1e-9 * expected.norm()


@needs_float64
def test_two_forwards_in_separate_iterations_fit_the_memory_of_one():
    net, x = encoder(12).double(), torch.randn(128, 8, 64, dtype=torch.double)

    def train(parts, block):
        outputs = []
        for part in parts:
            with block:
                outputs.append(net(part).mean(1))
                if len(outputs) == len(parts):
                    pca_loss(torch.cat(outputs)).backward()

    def run(parts, block):
        net.zero_grad()
        peak = peak_of(lambda: train(parts, block))
        return peak, torch.cat([it.grad.flatten() for it in net.parameters()])

    one, _ = run(x.chunk(2)[:1], contextlib.nullcontext())
    _, expected = run([x], contextlib.nullcontext())
    net.zero_grad()
    with lowtide.Budget("min") as probe:
        pass
    peak, found = run(x.chunk(2), lowtide.Budget(probe.last.peak_bytes + one))
    assert peak <= one
    assert (found - expected).norm() < 1e-9 * expected.norm()


@pytest.mark.parametrize("budget", [None, "min", "1GiB"])
@pytest.mark.parametrize("autocast", [False, True])
def test_it_equals_the_chunks_run_one_after_the_other(budget, autocast):
    def step(chunked):
        net = nn.Sequential(encoder(2, dropout=0.3), nn.BatchNorm1d(8), nn.Tanh())
        heat, calls = torch.tensor(2.0, requires_grad=True), []
        net.register_forward_hook(lambda module, args, output: calls.append(len(output)))
        a, b = (torch.randn(70, 64, requires_grad=True) for _ in range(2))
        scaler, tower = torch.amp.GradScaler(DEVICE), chunked(net, 32)
        with lowtide.Budget(extra=budget) if budget else contextlib.nullcontext():
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast, cache_enabled=False):
                loss = contrastive(tower(a), tower(b * 2), heat)
            scaler.scale(loss).backward()
        return loss, state_of(net), a.grad, b.grad, heat.grad, calls

    assert outcome(step, functools.partial(lowtide.chunked, check=False)) == outcome(
        step, one_by_one
    )


def test_many_chunks_lose_no_precision_under_autocast_and_warn_with_bfloat16_weights():
    net, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), torch.rand(2048, 16)
    expected = gradients(net(x).sum(), net[0].weight)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = lowtide.chunked(net, 4)(x).float().sum()
    assert (gradients(loss, net[0].weight) - expected).norm() < 0.005 * expected.norm()
    with pytest.warns(RuntimeWarning, match="float32 weights under autocast"):
        lowtide.chunked(net.bfloat16(), 32)(x.bfloat16())


def test_a_function_may_write_to_its_chunk():
    net, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)), torch.randn(10, 4)
    x.requires_grad_()
    expected = gradients(net(x * 2).std(), x)
    torch.testing.assert_close(gradients(lowtide.chunked(net, 3)(x * 2).std(), x), expected)


@pytest.mark.cpu
def test_sparse_inputs_and_function_transforms():
    weight, x = torch.randn(4, 2), torch.randn(10, 4).relu()
    project = lowtide.chunked(lambda rows, weights: rows @ weights[0], 3, split="rows")
    torch.testing.assert_close(project(x.to_sparse(), [weight]), x @ weight)
    found = torch.func.grad(lambda weight: project(x, [weight]).sum())(weight)
    torch.testing.assert_close(found, x.sum(0)[:, None].expand(4, 2))


def test_attributes_are_joined_like_fields_and_items():
    @dataclasses.dataclass
    class Doubling:
        z: torch.Tensor

        def __post_init__(self):
            self.twice = 2 * self.z

    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            vars(self).update(items)

    x = torch.randn(10, 2)
    left, right = lowtide.chunked(lambda x: (Doubling(x), Attributes(z=x)), 4)(x)
    torch.testing.assert_close((left.twice, right.z, right["z"]), (2 * x, x, x))


def test_weights_that_a_function_only_closes_over():
    weight, x = torch.randn(64, 8, requires_grad=True), torch.randn(50, 64)
    project = lowtide.chunked(lambda rows: (rows @ weight).sin(), size=7)
    expected = gradients((x @ weight).sin().std(), weight)
    torch.testing.assert_close(gradients(project(x).std(), weight), expected)


def test_memory_is_one_chunks_and_grows_only_by_inputs_and_outputs():
    net = encoder(4, dropout=0.1)
    chunked = lowtide.chunked(net, size=128)

    def peak(fn, rows):
        x = torch.randn(rows, 64)
        net.zero_grad()
        return peak_of(lambda: fn(x).std().backward())

    small = peak(chunked, 2051)
    assert small < 0.15 * peak(net, 2051)
    assert (chunked.last.chunks, chunked.last.size) == (17, 128)
    assert chunked.last.kept_bytes < 4096
    assert "2051 rows in 17 chunks" in str(chunked.last)
    outputs = 2 * 2051 * 8 * 4
    assert peak(chunked, 3 * 2051) - small < 4 * outputs


def test_a_slice_does_not_hold_what_it_was_cut_from():
    net, x = nn.Linear(8, 256), torch.randn(512, 32, 8)
    first_token = lowtide.chunked(lambda rows: net(rows)[:, 0], size=16)
    assert peak_of(lambda: first_token(x).std().backward()) < 4 * MIB  # All of it is 16.


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


def test_structures_are_split_and_joined():
    weight, x, seen = torch.randn(3, requires_grad=True), torch.randn(10, 3), []

    def fn(sample, pair, *, options):
        seen.append((type(sample), type(pair), len(pair.right[0]), options["texts"]))
        y = sample.x * weight * options["scale"] + pair.left + options["row"]
        return {"y": y, "more": (Sample(y.sum(1), sample.name), None), "pair": Pair(y[:, 0], 1)}

    options = {"scale": torch.tensor(2.0), "texts": ["a", "b"], "row": torch.ones(1, 3)}
    arguments = Sample(x, "tag"), Pair(x + 1, [x])
    expected, found = (it(*arguments, options=options) for it in (fn, lowtide.chunked(fn, 4)))
    assert seen[1:] == [(Sample, Pair, rows, ["a", "b"]) for rows in (4, 4, 2)]
    assert torch.equal(found["y"], expected["y"])
    assert torch.equal(found["more"][0].x, expected["more"][0].x)
    assert (found["more"][0].name, found["more"][1], found["pair"].right) == ("tag", None, 1)


def test_hugging_face_batches_and_outputs():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    ids = torch.randint(50, (9, 6))
    batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": ids.clamp(max=1)})
    expected = model(**batch, output_hidden_states=True)
    by_batch = lowtide.chunked(lambda batch: model(batch.input_ids, batch.attention_mask), 4)
    found = lowtide.chunked(model, 4)(**batch, output_hidden_states=True)
    assert type(found) is type(expected)
    torch.testing.assert_close(found.hidden_states, expected.hidden_states)
    torch.testing.assert_close(found[1], found.pooler_output)
    torch.testing.assert_close(by_batch(batch).pooler_output, expected.pooler_output)
    assert batch.input_ids is ids


@pytest.mark.parametrize("split", ["x", 0, ["x", "names"]])
def test_split_says_what_carries_the_batch(split):
    x, square, seen = torch.randn(6, 6), torch.randn(6, 6, requires_grad=True), []

    def fn(x, square, names):
        seen.append(names)
        return x @ square

    found = lowtide.chunked(fn, 4, split=split)(x, square, names=list("abcdef"))
    torch.testing.assert_close(found, x @ square)
    assert seen[-1] == list("ef" if isinstance(split, list) else "abcdef")


def test_a_chunked_module_stands_in_for_the_module():
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    plain, model = nn.ModuleDict({"net": net}), nn.ModuleDict({"net": lowtide.chunked(net, 2)})
    assert list(model.state_dict()) == list(plain.state_dict())
    assert dict(model.named_parameters()) == dict(plain.named_parameters())
    model.load_state_dict({name: it * 0 for name, it in plain.state_dict().items()})
    model.eval().half()
    assert (net.training, model.net.training, net[0].weight.dtype) == (False, False, torch.half)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.ones_(next(twin.parameters()))
        assert twin.net(torch.ones(3, 4).half()).tolist() == [[4] * 4] * 3
    assert net[0].weight.count_nonzero() == 0
    model.net.scale, visited = 3, []
    model.apply(visited.append)
    assert (net.scale, net in visited, model.net[0]) == (3, True, net[0])


def test_attributes_are_the_modules_but_for_a_wrapped_forward():
    class Scaling(nn.Module):
        _scale = 1

        def forward(self, x):
            return x * self._scale

    net = lowtide.chunked(Scaling(), 2)
    net._scale = 10
    assert net(torch.ones(3)).tolist() == [10] * 3
    del net._scale
    assert net(torch.ones(3)).tolist() == [1] * 3


@pytest.mark.cpu
def test_accelerate_prepares_and_unwraps_it():
    accelerate = pytest.importorskip("accelerate")
    accelerator, x = accelerate.Accelerator(mixed_precision="bf16", cpu=True), torch.randn(16, 8)
    try:
        model = accelerator.prepare(lowtide.chunked(net := nn.Linear(8, 8), 4))
        with torch.autocast("cpu", torch.bfloat16):
            expected = net(x).float()
        torch.testing.assert_close(model(x), expected)
        torch.testing.assert_close(accelerator.unwrap_model(model, False)(x), net(x))
        assert model.last.chunks == 4
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_spare_budget_keeps_chunks():
    net, x = encoder(), torch.randn(2048, 64)
    chunked, replays = lowtide.chunked(net, 256), []
    plain = peak_of(lambda: net(x).std().backward())
    for share in (0.25, 0.7, 1.5):
        budget = lowtide.Budget(extra=share * plain)
        for _ in range(2):
            assert peak_of(inside(budget, lambda: chunked(x).std().backward())) <= share * plain
        replays.append(budget.last.recomputed_ops)
    assert replays[0] > replays[1] > replays[2] == 0


def test_auto_picks_the_largest_chunk_that_fits():
    net, x = encoder(), torch.randn(2048 if ON_CPU else 6144, 64)
    chunked = lowtide.chunked(net, "auto")
    for rows in (256, 1024) if ON_CPU else (1024, 3072):
        net.zero_grad()
        limit = peak_of(lambda rows=rows: net(x[:rows]).std().backward())
        for _ in range(2):
            net.zero_grad()
            budget = lowtide.Budget(extra=limit)
            assert peak_of(inside(budget, lambda: chunked(x).std().backward())) <= limit
            assert 0.6 * rows < chunked.last.size <= rows
    with torch.no_grad():
        torch.testing.assert_close(chunked(x), net(x))


def test_mistakes_name_the_argument():
    x = torch.randn(6, 2, requires_grad=True)

    def add(left, right):
        return left + right

    for size in (0, -1, 2.5, "big", True):
        with pytest.raises((ValueError, TypeError), match="size must be"):
            lowtide.chunked(add, size)
    with pytest.raises(TypeError, match="fn must be"):
        lowtide.chunked(x)
    for call, message in [
        (lambda: lowtide.chunked(add)(x, right={"y": x[:5]}), "left has 6 rows, but right.y has 5"),
        (lambda: lowtide.chunked(add)(x[:0], 1), "empty: left has 0 rows"),
        (lambda: lowtide.chunked(add)(1, ["a"]), "no argument has a batch dimension"),
        (lambda: lowtide.chunked(add, split="middle")(x, x), 'split names "middle"'),
        (lambda: lowtide.chunked(add, "auto")(x, x), "no Budget is open"),
        (lambda: lowtide.chunked(torch.sum, 4)(x), "output has no batch dimension"),
        (lambda: lowtide.chunked(lambda x: {"z": x.sum(0)}, 4)(x), "output.z has no batch"),
        (lambda: lowtide.chunked(lambda x: x @ x.T, 4)(x), "output cannot be joined"),
        (lambda: lowtide.chunked(lambda x: (x, len(x)), 4)(x), "output.1 differs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
