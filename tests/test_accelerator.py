"""What accelerators need of the engine, as far as any device can show it."""

import random
import subprocess
import sys
import types

import lowtide
import pytest
import torch
import torch.nn.functional as F
from harness import MIB, inside, peak_of, replay_forced, through
from lowtide._engine import session
from lowtide._torch import devices, storages
from torch import nn

SIZES = [1, 7, 1087, 1088, 1089, 5441, 2**14, 50257 * 4, 1021 * 768, 2**22, 2**22 + 2]


def digest(tensor):
    return storages.checksum(tensor.contiguous().untyped_storage())


@pytest.fixture(params=["bytes", "words", "no product"])
def factors(request, monkeypatch):
    """Each way of multiplying. Words serve MPS where it has no product of bytes."""
    if request.param == "no product":
        monkeypatch.setattr(storages, "multiplies_exactly", lambda device: False)
    if request.param == "words":
        monkeypatch.setattr(storages, "FACTOR", torch.int32)
        monkeypatch.setattr(storages, "_COLUMNS", 40)
        monkeypatch.setattr(storages, "RESULT_BYTES", 160)
        monkeypatch.setattr(storages, "_SECRET", random.Random(0).randbytes(120 * 2**14))
        monkeypatch.setattr(storages, "_keys_on", storages._keys_on.__wrapped__)
        monkeypatch.setattr(storages, "multiplies_exactly", storages.multiplies_exactly.__wrapped__)
        monkeypatch.setattr(storages, "_key", storages._key.__wrapped__)
    with torch.device("cpu" if request.param == "words" else torch.get_default_device()):
        yield


@pytest.mark.parametrize("size", SIZES)
def test_a_checksum_sees_one_bit_anywhere_and_is_the_same_on_the_cpu(size, factors):
    data = torch.randint(256, (size,), dtype=torch.uint8)
    expected = digest(data)
    assert torch.equal(expected.cpu(), digest(data.cpu().clone()))
    chance = random.Random(size)
    for index in {0, size - 1, *(chance.randrange(size) for _ in range(6))}:
        changed = data.clone()
        changed[index] ^= 1 << chance.randrange(8)
        assert not torch.equal(digest(changed), expected), index


def test_a_checksum_sees_changes_that_keep_every_sum(factors):
    x = torch.randn(64, 64)
    signs, ulps = x.clone(), x.clone()
    signs[0, [1, 3]] *= -1
    ulps.view(torch.int32)[0, [0, 2]] += torch.tensor([1, -1], dtype=torch.int32)
    others = [-x, signs, ulps, x[[1, 0, *range(2, 64)]], x.t(), x.roll(2, 1)]
    one_hots = [F.one_hot(torch.randint(64, (64,)), 64).float() for _ in range(100)]
    digests = {tuple(digest(it).tolist()) for it in (x, *others, *one_hots)}
    assert len(digests) == 107


@pytest.mark.cpu
@pytest.mark.parametrize("keeps_hook", [False, True])
def test_a_generator_whose_clone_has_only_the_seed_is_rewound_all_the_same(monkeypatch, keeps_hook):
    real = torch.default_generator
    generator = types.SimpleNamespace(
        clone_state=lambda: torch.Generator().manual_seed(real.initial_seed()),
        get_state=real.get_state,
        initial_seed=real.initial_seed,
        set_state=real.set_state,
    )
    monkeypatch.setattr(devices.require("cpu"), "generator", generator)
    # MPS has no hook. Only a new recorder asks.
    if not keeps_hook:
        monkeypatch.setattr(devices.require("cpu"), "has_generator_hook", False)
    monkeypatch.setattr(session._threads, "recorder", None, raising=False)
    through(lambda x: F.dropout(F.dropout(x, 0.5).sin(), 0.5), (64, 64))


# On CUDA, a refusal that the hook could not answer says nothing against the aim.
@pytest.mark.cpu("cuda")
def test_auto_learns_from_running_out_of_memory_in_the_words_of_mps():
    x, budget = torch.ones(64, requires_grad=True), lowtide.Budget(extra="auto")
    limits = []
    for _ in range(2):
        with pytest.raises(lowtide.BudgetError, match="the device ran out of memory"), budget:
            x.sin()
            raise RuntimeError("MPS backend out of memory (MPS allocated: 17.7 GiB, ...)")
        limits.append(budget.last.limit_bytes)
    assert limits[1] < 0.9 * limits[0]


@pytest.mark.cpu
def test_free_memory_on_mps_leaves_out_what_metal_holds(monkeypatch):
    held = {"tensors": 100 * MIB, "cache": 300 * MIB, "graphs": 50 * MIB}
    monkeypatch.setattr(torch._C, "_mps_get_default_generator", torch.Generator, raising=False)
    monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: 10)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000 * MIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: held["tensors"])
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: sum(held.values()))
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: held.update(cache=0))
    device = devices.Mps(torch.device("mps", 0))
    for _ in range(4):
        held["cache"] = 300 * MIB
        assert device.free_bytes() == 850 * MIB


@pytest.mark.cpu
@pytest.mark.parametrize(("end", "replays"), [(64, 1), (48, 0)])
def test_a_grouped_product_that_leaves_rows_unwritten_is_kept(end, replays):
    x, experts = torch.randn(64, 16, requires_grad=True), torch.randn(2, 16, 16)
    offsets = torch.tensor([16, end], dtype=torch.int32)
    with replay_forced(), lowtide.Budget(extra="min") as budget:
        torch._grouped_mm(x, experts, offsets)[:end].sin().sum().backward()
    assert budget.last.recomputed_ops == replays


@pytest.mark.cpu
def test_without_the_hook_a_convolution_that_unfolds_its_input_is_allowed_for(monkeypatch):
    monkeypatch.setenv("LOWTIDE_NO_HOOK", "1")
    monkeypatch.setattr(devices.require("cpu"), "counting", "outputs")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    layers = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.SiLU()) for _ in range(12))
    model, x = nn.Sequential(*layers), torch.randn(4, 8, 80, 80)
    step = inside(lowtide.Budget(extra="16MiB"), lambda: model(x).sum().backward())
    assert peak_of(step) <= 16 * MIB


@pytest.mark.cpu
def test_a_long_graph_is_freed_on_a_small_stack():
    program = """if True:
        import threading, lowtide, torch

        def train():
            h = x = torch.ones(2, requires_grad=True)
            with lowtide.Budget(extra="1GiB"):
                for index in range(10_000):
                    h = h + h / 1e6 if index % 3 else h.view(2)
                    middle = h if index <= 7_000 else middle
                h.sum().backward()
            del h
            del middle
            print(x.grad is not None)

        lowtide.checkpoint(torch.sin, torch.ones(1))
        threading.stack_size(2**19)
        threading.Thread(target=train).start()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
