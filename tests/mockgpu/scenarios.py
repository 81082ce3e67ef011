"""What `test_mock_gpu.py` runs on the mock GPU. Sizes and threads are real; values are not."""

import contextlib
import ctypes
import functools
import gc

import lowtide
import pytest
import torch
from harness import Tower, around_each
from lowtide._torch import devices
from torch import nn
from torch.utils.checkpoint import checkpoint

MIB = 2**20
torch.backends.cudnn.enabled = False


class Transformer(nn.Module):
    def __init__(self, words=2000):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, 512), nn.Linear(512, words)
        layers = (nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(12))
        self.layers = nn.Sequential(*layers)

    def train_on(self, tokens):
        logits = self.head(self.layers(self.embed(tokens)))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        del logits
        loss.backward()


def set_capacity(size):
    gc.collect()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(size))


@pytest.fixture(autouse=True)
def empty_device():
    set_capacity(16 * 2**30)


def train(block, lengths=(512, 512, 512), autocast=False):
    """Returns each step's `max_memory_allocated`, and the generator's final offset."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Transformer()
    optimizer, peaks = torch.optim.AdamW(model.parameters()), []
    for length in lengths:
        tokens = torch.zeros(16, length, dtype=torch.long, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        with block, torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            model.train_on(tokens)
            optimizer.step()
            optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())
    return peaks, torch.cuda.default_generators[0].get_offset()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformer_runs_in_a_third_of_its_plain_peak(autocast):
    plain, offset = train(contextlib.nullcontext(), autocast=autocast)
    limit = max(plain) * (45 if autocast else 33) // 100
    budget = lowtide.Budget(limit)
    peaks, found_offset = train(budget, autocast=autocast)
    assert max(peaks) <= limit
    assert found_offset == offset > 0
    assert budget.last.peak_bytes == peaks[-1]
    assert budget.last.plain_peak_bytes == pytest.approx(plain[-1], rel=0.03)
    assert "on cuda:0 (planned)" in str(budget.last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_step_allows_for_the_tiles_of_attention_on_short_sequences(dtype):
    x = torch.ones(512, 4, 16, 8, device="cuda", dtype=dtype, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with lowtide.Budget(extra="96MiB"):
        h = x
        for _ in range(128):
            h = h.sin()
        nn.functional.scaled_dot_product_attention(h, h, h).sum().backward()
    assert torch.cuda.max_memory_allocated() - before <= 96 * MIB


def rise(block, model, step):
    """How far `max_memory_allocated` rises in one `step` inside `block`."""
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with block:
        step()
    return torch.cuda.max_memory_allocated() - before


def job(name):
    """A model, its blocks and its step."""
    with torch.device("cuda"):
        if name == "tower":
            tower, x = Tower(), torch.zeros(65536, 64)
            return tower, tower.blocks, lambda: tower.train_on(x)
        model = Transformer(words=32768 if name == "logits" else 512)
        tokens = torch.zeros(16, 512, dtype=torch.long)
        return model, model.layers, lambda: model.train_on(tokens)


@pytest.mark.parametrize("name", ["encoder", "logits", "tower"])
def test_min_and_checkpoint_are_no_worse_than_checkpointing(name):
    model, blocks, step = job(name)
    theirs = rise(around_each(blocks, torch.utils.checkpoint.checkpoint), model, step)
    assert rise(around_each(blocks, lowtide.checkpoint), model, step) <= 1.02 * theirs
    budget = lowtide.Budget(extra="min")
    assert max(rise(budget, model, step) for _ in range(3)) <= 1.02 * theirs


@pytest.mark.parametrize("name", ["encoder", "tower"])
def test_a_new_budget_holds_the_floor_from_its_first_step(name):
    model, _, step = job(name)
    lowest = lowtide.Budget(extra="min")
    for _ in range(2):
        rise(lowest, model, step)
    floor = lowest.last.floor_bytes
    budget = lowtide.Budget(extra=floor)
    assert max(rise(budget, model, step) for _ in range(3)) <= floor


def test_lengths_that_change():
    peaks, _ = train(lowtide.Budget("1500MiB"), [300, 512, 128, 470, 512, 399])
    assert max(peaks) <= 1500 * MIB


def test_auto_completes_where_the_plain_step_runs_out_of_memory():
    set_capacity(2 * 2**30)
    with pytest.raises(torch.OutOfMemoryError):
        train(contextlib.nullcontext())
    gc.collect()
    budget = lowtide.Budget("auto")
    train(budget, [512] * 5)
    assert budget.last.recomputed_ops > 0


def test_the_devices_own_out_of_memory_error_becomes_a_budget_error():
    set_capacity(2**29)
    with pytest.raises(lowtide.BudgetError, match="the device ran out of memory") as caught:
        train(lowtide.Budget("12GiB", host=0))
    assert caught.value.floor_is_lower_bound


def test_without_the_hook_the_allocator_is_sampled(monkeypatch):
    monkeypatch.setenv("LOWTIDE_NO_HOOK", "1")
    monkeypatch.setattr(devices.require("cuda"), "counting", "sampled")
    budget = lowtide.Budget("1500MiB")
    assert max(train(budget)[0]) <= 1500 * MIB
    assert "sampled between ops" in str(budget.last)


def launches_of(block, steps=6):
    """In the last step, with the highest peak of any."""
    count = ctypes.CDLL(None).mock_launches
    with torch.device("cuda"):
        layers = (nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True) for _ in range(8))
        model, x = nn.Sequential(*layers).bfloat16(), torch.zeros(16, 512, 512).bfloat16()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        model.zero_grad()
        before, launches = torch.cuda.memory_allocated(), count()
        with block(model):
            model(x).sum().backward()
    return count() - launches, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("is_hooked", [True, False])
def test_a_plan_at_the_checkpoints_peak_takes_under_twice_its_launches(is_hooked, monkeypatch):
    theirs, peak = launches_of(lambda model: around_each(model, checkpoint))
    reads, statistics = [], torch._C._cuda_memoryStats
    if not is_hooked:
        monkeypatch.setenv("LOWTIDE_NO_HOOK", "1")
        monkeypatch.setattr(devices.require("cuda"), "counting", "sampled")
        monkeypatch.setattr(
            torch._C, "_cuda_memoryStats", lambda it: reads.append(it) or statistics(it)
        )
    budget = lowtide.Budget(extra=1.05 * peak)
    ours, our_peak = launches_of(lambda _: reads.clear() or budget)
    assert our_peak <= 1.05 * peak
    assert ours < 2 * theirs
    assert len(reads) < budget.last.recomputed_ops * 2


def test_the_slowdown_of_a_step_of_small_ops_is_its_hosts():
    def slowdown(rows):
        x, budget = torch.zeros(rows, 1024, device="cuda", requires_grad=True), lowtide.Budget()
        with budget:
            functools.reduce(lambda h, _: h.sin(), range(20), x).sum().backward()
        assert budget.last.recomputed_ops == 0
        return budget.last.slowdown

    assert slowdown(16) > 1
    assert slowdown(2**15) == 0


def test_the_users_peak_statistic_is_left_alone():
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    x = torch.ones(MIB, device="cuda", requires_grad=True)
    with lowtide.Budget(extra="64MiB") as budget:
        x.sin().sin().sum().backward()
    assert budget.last.peak_bytes < 32 * MIB < 2**30 <= torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_budget_finds_the_device_on_which_the_step_runs(device):
    decoy = torch.ones(1, device="cuda") if device == "cpu" else None
    with lowtide.Budget("min") as budget:
        torch.ones(MIB, device=device, requires_grad=True).sin().sum().backward()
    assert f"step on {device}" in str(budget.last)
    del decoy


def test_checkpoint_replays_on_the_stream_of_the_first_run():
    x, side = torch.ones(4 * MIB, device="cuda", requires_grad=True), torch.cuda.Stream()

    def region(x):
        with torch.cuda.stream(side):
            h = x * 2
        return h.sin()

    y = lowtide.checkpoint(region, x).sum()
    torch.cuda.empty_cache()
    y.backward()
    assert side.cuda_stream in {segment["stream"] for segment in torch.cuda.memory_snapshot()}
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
