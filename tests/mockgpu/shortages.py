"""Out-of-memory errors on the mock GPU: what they say, and that the remedy they name works."""

import contextlib
import ctypes
import gc
import re

import lowtide
import mockcuda
import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import find_executable_batch_size
from torch import nn

MIB, GIB = 2**20, 2**30
WAYS = ["block", "attached"]
# A pass over all the imported libraries takes a second.
gc.freeze()


@pytest.fixture(autouse=True)
def card_of_4_gib():
    gc.collect()
    torch.cuda.empty_cache()
    mockcuda.set_capacity(4 * GIB)
    gc.disable()
    with torch.device("cuda"):
        yield
    gc.enable()


class Speller(nn.Module):
    def __init__(self, letters=50_000):
        super().__init__()
        self.table = nn.Embedding(letters, 256)
        pairs = ((nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6))
        self.body = nn.Sequential(*(nn.Sequential(*it) for it in pairs))
        self.out = nn.Linear(256, letters)

    def forward(self, ids, has_head=True):
        hidden = self.body(self.table(ids))
        return self.out(hidden) if has_head else hidden


def untiled_loss(model, ids):
    hidden = model(ids, has_head=False)
    with lowtide.keep():
        return F.cross_entropy(model.out(hidden), ids)


def stack(layers):
    """Each layer's weight takes 64 MiB."""
    return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(layers)))


def train(way, model, loss_of, optimizer=None, limit=None, exact=True, host=0):
    """Two steps. Returns the class and the text of the error, if there is one."""
    budget = lowtide.Budget(limit, exact=exact, host=host)
    torch.cuda.empty_cache()
    try:
        with budget.attach(model) if way == "attached" else contextlib.nullcontext():
            for _ in range(2):
                with budget if way == "block" else contextlib.nullcontext():
                    loss_of().backward()
                    if optimizer is not None:
                        # Its count of steps has to have a value.
                        with torch.device("cpu"):
                            optimizer.step()
                    model.zero_grad()
    except torch.OutOfMemoryError as error:
        model.zero_grad()
        return type(error), str(error)
    return None


def held(text, what):
    number, unit = re.search(rf"([\d.]+) ([MG])iB  {what}", text).groups()
    return float(number) * (MIB if unit == "M" else GIB)


def first_help(text):
    return text.split("help: ")[1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("tokens", "place"),
    [
        (32768, r"in forward.*\n.*\n  in aten.addmm.default in out \(Linear\)"),
        (16384, r"in forward.*\n.*\n  in aten._log_softmax.default"),
        (8192, r"in backward.*\n.*\n  in LogSoftmaxBackward0, the backward of aten._log_softmax"),
    ],
)
def test_logits_that_are_not_tiled_are_named_and_both_remedies_work(way, tokens, place):
    model, ids = Speller(), torch.zeros(tokens, dtype=torch.long)
    before = torch.cuda.memory_allocated()
    kind, text = train(way, model, lambda: untiled_loss(model, ids))
    assert torch.cuda.memory_allocated() - before < 40 * MIB
    assert kind is lowtide.BudgetError
    assert f"refused {tokens * 200_000 / GIB:.2f} GiB for logits\n  at {__file__}:" in text
    assert re.search(place, text)
    assert held(text, "weights") == pytest.approx(before, rel=0.03)
    assert not re.search("limit|budget|expandable|LoRA", text)

    size = int(re.search(r"size=(\d+)", first_help(text))[1])
    loss_of = lambda h, y: F.cross_entropy(model.out(h).float(), y, reduction="none")  # noqa: E731
    chunked = lowtide.chunked(loss_of, size=size)
    assert train(way, model, lambda: chunked(model(ids, False), ids).mean()) is None
    fewer = ids[: int(re.search(r"try (\d+) tokens", text)[1])]
    assert train(way, model, lambda: untiled_loss(model, fewer)) is None
    assert len(fewer) > 4 * GIB / 200_000 / 3 / 2


@pytest.mark.parametrize("way", WAYS)
def test_tiled_logits_are_named_and_both_remedies_work(way):
    model, ids = Speller(), torch.zeros(32768, dtype=torch.long)
    _, text = train(way, model, lambda: F.cross_entropy(model(ids), ids))
    assert f"refused 6.10 GiB for logits\n  at {__file__}:" in text
    assert "exact=False" in first_help(text) and "chunked" not in text
    assert train(way, model, lambda: F.cross_entropy(model(ids), ids), exact=False) is None
    fewer = ids[: int(re.search(r"try (\d+) tokens", text)[1])]
    assert train(way, model, lambda: F.cross_entropy(model(fewer), fewer)) is None
    assert len(fewer) > 4 * GIB / 200_000 / 2


def test_a_cache_of_keys_and_values_is_named_and_going_without_it_works():
    class Attention(nn.Linear):
        def forward(self, x, cache):
            cache.append(keys := super().forward(x))
            return x + keys.sin()

    class Decoder(nn.Sequential):
        def forward(self, h, use_cache):
            cache = []
            for layer in self:
                h = layer(h, cache if use_cache else [])
            return h.sum()

    model, x = Decoder(*(Attention(256, 256) for _ in range(40))), torch.ones(2**17, 256)
    assert "use_cache=False" in first_help(train("block", model, lambda: model(x, True))[1])
    assert train("block", model, lambda: model(x, False)) is None


def test_attention_and_wide_layers_are_no_logits():
    query, wide = nn.Linear(64, 64), nn.Sequential(nn.Linear(1024, 20480), nn.GELU())

    def attend(x):
        return (query(x) @ x.mT).softmax(-1) @ x

    for model, loss_of in [
        (query, lambda: attend(torch.ones(2, 17000, 64)).sum()),
        (wide, lambda: wide(torch.ones(30000, 1024)).sum()),
    ]:
        assert "logits" not in train("block", model, loss_of)[1]


def test_a_smaller_batch_is_estimated():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(3)))
    _, text = train("block", model, lambda: model(torch.ones(800_000, 512)).sum())
    share = int(re.search(r"try (\d+)% of", first_help(text))[1])
    assert share >= 20
    assert train("block", model, lambda: model(torch.ones(8000 * share, 512)).sum()) is None


@pytest.mark.parametrize("way", WAYS)
def test_an_optimizers_temporaries(way):
    model, x = stack(14), torch.ones(8, 4096)

    def attempt(**options):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        return train(way, model, lambda: model(x).sum(), optimizer)

    assert attempt() is None
    # With a transposed weight in it, the optimizer's list cannot be shortened.
    model[0].weight.data = model[0].weight.data.t()
    gc.collect()
    before = torch.cuda.memory_allocated()
    kind, text = attempt()
    assert torch.cuda.memory_allocated() == before
    assert kind is torch.OutOfMemoryError
    assert f"optimizer step (AdamW): cuda:0 refused 64.0 MiB\n  at {__file__}:" in text
    shares = [held(text, it) / MIB for it in ("weights", "gradients", "optimizer state")]
    assert shares == pytest.approx([896, 896, 1792], rel=0.01)
    assert held(text, "workspace and temporaries") > 400 * MIB
    assert "fused=True" in first_help(text) and "foreach=False" in first_help(text)
    assert attempt(fused=True) is None
    assert attempt(foreach=False) is None


@pytest.mark.parametrize("way", WAYS)
def test_state_that_cannot_fit(way):
    model, x = stack(24), torch.ones(8, 4096)
    _, text = train(way, model, lambda: model(x).sum(), torch.optim.AdamW(model.parameters()))
    assert "need 6.0" in text and "LoRA" in text and "Adafactor" in text
    assert "host=" in first_help(text)
    assert not re.search("fused=|foreach|smaller batch|expandable", text)
    assert (
        train(way, model, lambda: model(x).sum(), torch.optim.Adafactor(model.parameters())) is None
    )
    adam = torch.optim.AdamW(model.parameters())
    assert train(way, model, lambda: model(x).sum(), adam, host="8GiB") is None


@pytest.mark.parametrize("way", WAYS)
def test_state_that_the_host_cannot_take_either_is_refused_before_the_update(way):
    model, x = stack(40), torch.ones(8, 4096)
    adam = torch.optim.AdamW(model.parameters())
    kind, text = train(way, model, lambda: model(x).sum(), adam, host="3GiB")
    assert kind is lowtide.BudgetError and not adam.state
    assert "within host=3.00 GiB" in text and "are untouched" in text
    assert "more room for offloading" in first_help(text)
    assert not re.search("fused=|try Budget", text)


@pytest.mark.parametrize(("limit", "host"), [("auto", "1792MiB"), ("min", "1GiB")])
def test_an_update_with_little_room_anywhere_is_whole_or_not_begun(limit, host):
    model, x = stack(22), torch.ones(8, 4096)
    adam = torch.optim.AdamW(model.parameters())
    error = train("block", model, lambda: model(x).sum(), adam, limit=limit, host=host)
    assert error is None or error[0] is lowtide.BudgetError
    assert len({it._version for it in model.parameters()}) == 1


def test_tensors_that_leave_during_a_step_are_not_taken_for_inputs():
    model, x = stack(24), torch.ones(8, 4096)
    adam = torch.optim.AdamW(model.parameters())
    _, text = train("block", model, lambda: model(x).sum(), adam, limit="1600MiB", host="1GiB")
    assert "other tensors" not in text and "3.00 GiB of optimizer state comes on top" in text


def test_min_offloads_where_the_card_is_too_small():
    model, x = stack(48), torch.ones(8, 4096)
    assert train("block", model, lambda: model(x).sum(), limit="min", host=None) is None


def test_an_optimizer_without_those_options_is_not_offered_them():
    class Greedy(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            return [it.grad.repeat(3, 1) for it in self.param_groups[0]["params"]]

    model = stack(16)
    optimizer = Greedy(model.parameters(), {})
    with pytest.raises(torch.OutOfMemoryError) as caught, lowtide.Budget().attach(model):
        optimizer.step(lambda: model(torch.ones(8, 4096)).sum().backward())
    assert "optimizer step (Greedy)" in str(caught.value)
    assert not re.search("fused=|foreach", str(caught.value))
    del caught


def grow(x):
    """Needs 2 GiB in one piece."""
    return x.expand(2**29).sin()[:1].detach() + x


def test_memory_that_another_holds():
    model, runtime, block = nn.Linear(1, 1), ctypes.CDLL(None), ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(3 * GIB)) == 0
    try:
        _, text = train("block", model, lambda: grow(model.bias))
    finally:
        runtime.cudaFree(block)
    assert held(text, "other processes") == pytest.approx(3 * GIB, rel=0.01)
    assert "stop the other processes" in first_help(text)
    assert train("block", model, lambda: grow(model.bias)) is None


def test_a_limit_names_the_logits_at_its_peak():
    model, ids = Speller(), torch.zeros(2048, dtype=torch.long)
    _, text = train("block", model, lambda: F.cross_entropy(model(ids), ids), limit="600MiB")
    # They are tiled, so there is one copy, beside the head's gradients and their workspace.
    assert 1 < held(text, "logits") / (2048 * 200_000) < 1.5
    inexact = re.search(r"exact=False.* total=.*\((\d+) bytes", text)[1]
    loss_of = lambda: F.cross_entropy(model(ids), ids)  # noqa: E731
    assert train("block", model, loss_of, limit=int(inexact), exact=False) is None
    fewer = ids[: int(re.search(r"try (\d+) tokens", text)[1])]
    assert (
        train("block", model, lambda: F.cross_entropy(model(fewer), fewer), limit="600MiB") is None
    )


def test_the_report_tells_weights_from_state_and_groups_layers():
    model, ids, budget = Speller(1000), torch.zeros(8192, dtype=torch.long), lowtide.Budget()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with budget:
            F.cross_entropy(model(ids), ids).backward()
            optimizer.step()
            optimizer.zero_grad()
    text, weights = str(budget.last), sum(it.nbytes for it in model.parameters())
    assert held(text, "weights") == pytest.approx(weights, rel=0.01)
    assert held(text, "optimizer state") == pytest.approx(2 * weights, rel=0.01)
    assert held(text, r"6 GELU layers, such as body.0.1: saved") == 6 * 8192 * 4096


@pytest.mark.parametrize("way", WAYS)
def test_accelerates_finder_finds_a_batch_size(way):
    model, budget = Speller(), lowtide.Budget()

    @find_executable_batch_size(starting_batch_size=24000)
    def step(tokens):
        ids = torch.zeros(tokens, dtype=torch.long)
        with budget if way == "block" else contextlib.nullcontext():
            F.cross_entropy(model(ids), ids).backward()
        return tokens

    with budget.attach(model) if way == "attached" else contextlib.nullcontext():
        assert 16000 < step() < 21000


def test_fragments():
    """It comes last, since it changes the allocator."""

    def attempt():
        model, pins = nn.Linear(1, 1), []
        blocks = [torch.empty(GIB, dtype=torch.uint8) for _ in range(3)]
        while blocks:
            del blocks[0]
            pins += [torch.empty(it * MIB, dtype=torch.uint8) for it in (1008, 16)]
        del pins[::2]
        return train("block", model, lambda: grow(model.bias))

    _, text = attempt()
    assert held(text, "reserved by PyTorch, but in fragments") == pytest.approx(3 * GIB, rel=0.03)
    assert "expandable_segments:True" in first_help(text)
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    assert attempt() is None
