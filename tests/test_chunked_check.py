"""`lowtide.chunked` gives the whole batch's result or an error, and its check leaves no trace."""

import contextlib
import inspect
import random

import lowtide
import numpy as np
import pytest
import torch
from harness import DEVICE, outcome, state_of
from torch import nn
from torch.nn import functional as F

ROWS, SIZE = 16, 4
LENGTHS = [1 + row * 7 % 5 for row in range(ROWS)]


def pooled(x, lengths):
    return torch.stack([row[:length].mean(0) for row, length in zip(x, lengths, strict=False)])


def closed_over(module, pick=lambda it: it):
    return lambda x: pick(module(x))


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class Gated(nn.Module):
    """Sequence-first attention, behind a gate that starts closed."""

    def __init__(self, opening):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.gate = nn.Parameter(torch.full((8,), opening))

    def forward(self, x):
        return x + self.gate * self.attention(x, x, x)[0]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5, 8))

    def forward(self, x):
        y, self.centre = x - self.centre, self.centre.lerp(x.mean(0), 0.1)
        return y


class KeepsLoss(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = y.square().sum()
        return y


MIXING = {
    "sequence first": lambda: nn.TransformerEncoderLayer(8, 2, 8),
    "a recurrent state": lambda: closed_over(
        nn.GRU(8, 8, SIZE, batch_first=True), lambda it: it[1]
    ),
    "a sequence-first RNN": lambda: closed_over(nn.RNN(8, 8), lambda it: it[0]),
    "similarity": lambda: lambda x: x[:, 0] @ x[:, 0].T,
    "a faint mean": lambda: lambda x: x + 0.01 * x.mean(0),
    "the largest": lambda: lambda x: x / x.abs().max(),
    "a running sum": lambda: lambda x: x.cumsum(0),
    "mixup": lambda: lambda x: x + x[torch.randperm(len(x))],
    "mixup by flipping": lambda: lambda x: 0.7 * x + 0.3 * x.flip(0),
    "noise and a mean": lambda: lambda x: torch.randn_like(x) + x.mean(0),
    "the batch size": lambda: lambda x: F.dropout(x) / len(x),
    "the row's place": lambda: lambda x: x + torch.arange(len(x))[:, None, None],
    "a list that is closed over": lambda: lambda x: pooled(x, LENGTHS),
    "a rank": lambda: lambda x: x.argsort(0),
    "a list as output": lambda: lambda x: [0] * len(x),
    "a count": lambda: lambda x: (x, torch.tensor(len(x))),
    "a loss that starts at zero": lambda: lambda x: (x, (x * 0).mean()),
    "a total as long as a chunk": lambda: lambda x: x.sum(0)[:SIZE],
    "functional batch norm": lambda: lambda x: F.batch_norm(x, None, None, training=True),
    "batch norm in evaluation": lambda: nn.BatchNorm1d(5, track_running_stats=False).eval(),
    "a gate at zero": lambda: Gated(0.0),
    "a small gate": lambda: Gated(1e-5),
    "flipping by a drawn share": lambda: lambda x: x.lerp(x.flip(0), np.random.beta(9, 9)),
    "noise and the row's place": lambda: (
        lambda x: torch.randn_like(x) + torch.arange(len(x))[:, None, None]
    ),
    "a running centre": Centred,
    "running statistics": lambda: nn.InstanceNorm1d(5, track_running_stats=True),
    "counted words": lambda: nn.Sequential(
        Applied(lambda x: (x > 0).long()), nn.Embedding(2, 2, scale_grad_by_freq=True)
    ),
    "pairs of rows": lambda: lambda x: x.view(-1, 2, 5, 8).flip(1).flatten(0, 1),
}


@pytest.mark.parametrize(
    "around", [pytest.param("grad", marks=pytest.mark.slow), "no_grad", "autocast"]
)
@pytest.mark.parametrize("name", MIXING)
def test_rows_that_depend_on_each_other_are_refused_every_time(name, around):
    chunked, x = lowtide.chunked(MIXING[name](), SIZE), torch.randn(ROWS, 5, 8)
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=around == "autocast")
    for _ in range(2):
        refusal = pytest.raises(ValueError, match=r"split=|output differs")
        with autocast, torch.set_grad_enabled(around != "no_grad"), refusal:
            chunked(x)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        choice, y = self.gate(x).argmax(-1), x.clone()
        for index, expert in enumerate(self.experts):
            y[choice == index] = expert(x[choice == index]).to(y.dtype)
        return y


def with_own_generator():
    own = np.random.default_rng(0)
    return lambda x: x + own.normal(size=8).sum()


def forces(x):
    x = x.requires_grad_()
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


INDEPENDENT = {
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
    "an LSTM": lambda: closed_over(
        nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True), lambda it: it[0]
    ),
    "norms": lambda: nn.Sequential(nn.InstanceNorm1d(5), nn.BatchNorm1d(5).eval(), nn.Dropout1d()),
    "experts": Experts,
    "noise": lambda: lambda x: x + torch.randn_like(x) * random.random() + np.random.rand(),
    "a generator of its own": with_own_generator,
    "masked scores": lambda: lambda x: x.masked_fill(x > 0, -torch.inf),
    "a lazy layer": lambda: nn.LazyLinear(4),
    "a gradient": lambda: forces,
    "a layer that starts at zero": lambda: nn.Linear(8, 8).apply(lambda it: it.weight.data.zero_()),
    "noise for each row": lambda: lambda x: torch.stack([it + torch.randn_like(it) for it in x]),
    "a random slope": nn.RReLU,
    "drawing until accepted": lambda: lambda x: torch.distributions.VonMises(x, 1.0).sample(),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_pass_with_the_bits_of_unchecked_chunks(name, autocast):
    def step(check):
        random.seed(0), np.random.seed(0)
        fn, x = INDEPENDENT[name](), torch.randn(ROWS, 5, 8)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast and name != "an LSTM"):
            y = lowtide.chunked(fn, SIZE, check=check)(x)
        return y, random.random(), np.random.rand()

    assert outcome(step, True) == outcome(step, False)


@pytest.mark.parametrize("budget", [False, True])
def test_the_check_leaves_no_trace(budget):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.calls = nn.utils.spectral_norm(nn.Linear(8, 8)).eval(), 0
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            self.calls, self.kept = self.calls + 1, self.layer(x)
            self.total += x.sum(0)
            return self.kept.tanh()

    def step(check):
        net, features, count = Stateful(), [], 0
        net.layer.register_forward_hook(lambda module, args, output: features.append(output))

        def encode(x):
            nonlocal count
            count += 1
            return net(x)

        with lowtide.Budget("min") if budget else contextlib.nullcontext():
            y = lowtide.chunked(encode, SIZE, check=check)(torch.randn(ROWS, 8))
            (y.std() + torch.cat(features).std() + net.kept.sum()).backward()
        return state_of(net), net.calls, count

    assert outcome(step, True) == outcome(step, False)


@pytest.mark.parametrize("grad", [False, True])
def test_batch_norm_is_named_as_soon_as_it_trains(grad):
    net = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).eval()
    chunked, x = lowtide.chunked(closed_over(net), SIZE), torch.randn(8, 2, 5)
    nn.init.zeros_(net[1].weight)
    with torch.set_grad_enabled(grad):
        chunked(x), net.train(), chunked(x[:SIZE])
        with pytest.raises(ValueError, match=r"batch norm 1 \(BatchNorm1d\).* chunks of x"):
            chunked(x)


def test_a_gate_whose_data_is_assigned_stays_closed():
    class Masked(Gated):
        def forward(self, x):
            self.gate.data = self.gate * 1
            return x + self.gate

    model = Masked(0.0)
    lowtide.chunked(model, SIZE)(torch.randn(ROWS, 8))
    assert not model.gate.any()


def test_a_loss_that_a_module_keeps_is_refused():
    with pytest.raises(ValueError, match="penalty in KeepsLoss changed"):
        lowtide.chunked(KeepsLoss(8, 8), SIZE)(torch.randn(ROWS, 8))


def test_collated_fields_have_to_be_named():
    def scaled(x, fields):
        return x * torch.tensor([len(a) + len(b) for a, b in zip(*fields, strict=True)])[:, None]

    x, fields = torch.randn(ROWS, 8), [("a",) * 8 + ("bb",) * 8] * 2
    with pytest.raises(ValueError, match=r"fields\.0 has 16 entries"):
        lowtide.chunked(scaled, SIZE)(x, fields)
    found = lowtide.chunked(scaled, SIZE, split=["x", "fields"])(x, fields)
    assert torch.equal(found, scaled(x, fields))


def test_a_chunks_own_error_says_what_was_split():
    rnn = nn.GRU(8, 8, batch_first=True)
    with pytest.raises(RuntimeError, match=r"passed 4 of the 16 rows of input, .*split="):
        lowtide.chunked(rnn, SIZE)(torch.randn(ROWS, 5, 8), torch.randn(1, ROWS, 8))


def test_a_trainer_sees_the_arguments_of_the_modules_forward():
    model = nn.GRU(8, 8)
    assert inspect.signature(lowtide.chunked(model).forward) == inspect.signature(model.forward)


def test_the_check_comes_ever_less_often_but_finds_a_gate_that_opens(capsys):
    gate, x = torch.zeros(()), torch.randn(8, 4)
    chunked = lowtide.chunked(lambda x: print(len(x), end="") or x + gate * x.mean(0), SIZE)
    chunked(x), chunked(x), chunked(x), gate.fill_(1)
    assert capsys.readouterr().out == "44" + "3332" + "44" * 2
    with pytest.raises(ValueError, match="rows of output are not independent"):
        chunked(x)


@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda it: list(torch.tensor(it))])
def test_one_entry_for_each_sample_has_to_be_named(kind):
    x, lengths = torch.randn(ROWS, 5, 8), kind(LENGTHS)
    with pytest.raises(ValueError, match=r'(?s)lengths has 16 entries.*split=\["x", "lengths"\]'):
        lowtide.chunked(pooled, SIZE)(x, lengths)
    with pytest.raises(ValueError, match="not independent"):
        lowtide.chunked(pooled, SIZE, split="x")(x, lengths)
    found = lowtide.chunked(pooled, SIZE, split=["x", "lengths"])(x, lengths)
    torch.testing.assert_close(found, pooled(x, lengths))


@pytest.mark.parametrize("longest", [0, 6, 13])
@pytest.mark.parametrize("form", ["lengths", "list", "mask", "padding"])
def test_a_dependence_on_the_longest_row_is_found_wherever_that_is(form, longest):
    lengths = torch.full((ROWS,), 2).index_fill(0, torch.tensor(longest), 5)
    mask = torch.arange(5) < lengths[:, None]
    given, width = {
        "lengths": (lengths, max),
        "list": (lengths.tolist(), max),
        "mask": (mask.long(), lambda it: it.sum(1).max()),
        "padding": (~mask, lambda it: (~it).sum(1).max()),
    }[form]
    chunked = lowtide.chunked(lambda x, it: x[:, : width(it)].mean(1), SIZE, split=[0, 1])
    with pytest.raises(ValueError, match="not independent"):
        chunked(torch.randn(ROWS, 5), given)


def test_sequences_that_are_sorted_by_length_stay_sorted():
    def encode(x, lengths):
        return rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0]

    rnn, x = nn.GRU(8, 8), torch.randn(ROWS, 5, 8)
    lengths = torch.tensor(sorted(LENGTHS, reverse=True), device="cpu")
    torch.testing.assert_close(lowtide.chunked(encode, SIZE)(x, lengths), encode(x, lengths))


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_a_whole_hugging_face_clip_gives_its_similarities_and_loss(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes["num_hidden_layers"] = 1
    config = getattr(transformers, f"{name}Config")(
        text_config={**sizes, "vocab_size": 20},
        vision_config={**sizes, "image_size": 8, "patch_size": 4},
    )
    model, rows = getattr(transformers, f"{name}Model")(config), []
    if name == "Siglip":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    weights = [it for it in model.parameters() if it.requires_grad]
    modules, chunked = dict(model.named_modules()), lowtide.chunked(model, SIZE)
    batch = {"input_ids": torch.randint(20, (10, 5)), "pixel_values": torch.randn(10, 3, 8, 8)}
    for tower in model.text_model, model.vision_model:
        tower.register_forward_hook(lambda _, args, output: rows.append(len(output[0])))

    def step(fn):
        output = fn(**batch, return_loss=True)
        gradients = torch.autograd.grad(output.loss, weights)
        return output.loss, output.logits_per_image, gradients

    torch.testing.assert_close(step(chunked), step(model), atol=1e-4, rtol=1e-4)
    assert rows == [4, 4, 2] * 2 + [10] * 2 and chunked.last.chunks == 3
    with pytest.raises(ValueError, match="empty"):
        chunked(**{key: it[:0] for key, it in batch.items()})
    assert dict(model.named_modules()) == modules


@pytest.mark.parametrize("rows", [SIZE, 8, 9])
def test_outputs_that_all_rows_share_come_once_with_their_gradients(rows):
    class Clip(nn.Linear):
        def forward(self, x):
            return super().forward(x), heat.exp(), F.normalize(self.weight)

    model, heat, x = Clip(8, SIZE), torch.tensor(1.0, requires_grad=True), torch.randn(rows, 8)

    def step(fn):
        features, scale, prototypes = fn(x)
        loss = (scale * features @ prototypes).logsumexp(0).sum()
        return scale, prototypes, torch.autograd.grad(loss, (heat, model.weight))

    chunked = lowtide.chunked(model, SIZE)
    torch.testing.assert_close([step(chunked), step(chunked)], [step(model)] * 2)


def test_the_check_compiles_nothing():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.randn(8, 2)
    torch.testing.assert_close((lowtide.chunked(double, SIZE)(x), len(graphs)), (x * 2, 1))
