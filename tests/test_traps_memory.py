"""Ways in which a tape could hold memory that a plain step frees."""

import gc
import sys
import tracemalloc

import lowtide
import pytest
import torch
from harness import MIB, Tower, inside, peak_of, replay_forced
from lowtide._engine import session
from torch import nn

pytestmark = pytest.mark.usefixtures("small_workspaces")
SLACK = 2**17


def assert_no_higher_than_plain(train, forced=True):
    train()
    plain = peak_of(train)
    assert peak_of(inside(lowtide.Budget(extra="8GiB"), train)) <= plain + SLACK
    if forced:
        with replay_forced():
            assert peak_of(inside(lowtide.Budget(extra="8GiB"), train)) <= plain + SLACK


def live_megabyte_tensors():
    gc.collect()
    storages = [it for it in gc.get_objects() if type(it) is torch.UntypedStorage]
    return sum(storage.nbytes() >= MIB for storage in storages)


def test_a_replay_frees_its_intermediates():
    x = torch.randn(MIB // 4, requires_grad=True)

    def train():
        h = x
        for _ in range(30):
            h = h + 1
        h.sin().sum().backward()

    assert_no_higher_than_plain(train)


@pytest.mark.parametrize("retain_graph", [False, True])
def test_replayed_values_are_cleared_when_backward_ends(retain_graph):
    x = torch.randn(MIB // 4, requires_grad=True)
    with replay_forced(), lowtide.Budget(extra="1GiB"):
        h = x * 2
        unused, loss = h.cos().sum(), (h + 1).sin().sum()
        del h
        loss.backward(retain_graph=retain_graph)
        during = live_megabyte_tensors()
    del unused, loss
    assert during == live_megabyte_tensors()


def test_a_running_total_does_not_keep_every_microbatch():
    tower = Tower(1)

    def train():
        total = 0
        for _ in range(10):
            loss = tower(torch.randn(4096, 64))
            loss.backward()
            total = total + loss

    assert_no_higher_than_plain(train, forced=False)


@pytest.mark.parametrize("graph", ["freed", "unused head", "retained"])
def test_an_optimizer_inside_the_block_copies_nothing(graph):
    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    optimizer, x = torch.optim.AdamW(net.parameters()), torch.randn(8, 512)

    def train():
        h = net(x)
        unused = h.tanh() if graph == "unused head" else None
        loss = h.square().sum()
        loss.backward(retain_graph=graph == "retained")
        optimizer.step()
        optimizer.zero_grad()
        del unused

    assert_no_higher_than_plain(train)


def test_autocasts_cached_weights_count_as_not_freeable():
    tower, x = Tower(8, 128), torch.randn(512, 128)

    def train():
        tower.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16):
            tower.train_on(x)

    limit = int(0.85 * peak_of(train))
    tower.zero_grad()
    assert peak_of(inside(lowtide.Budget(extra=limit), train)) <= limit


def test_a_large_root_is_not_kept_for_a_small_result():
    scale = torch.ones((), requires_grad=True)

    def train():
        loss = scale * 2
        for _ in range(8):
            with lowtide.keep():
                large = torch.randn(MIB)
            loss = (loss * large.mean()).sin()
        loss.backward()

    assert_no_higher_than_plain(train)


def test_evaluation_without_no_grad_leaves_no_records():
    tower, x = Tower(2, 8), torch.randn(4, 8)
    with lowtide.Budget("min"):
        counts = [(tower(x).item(), session.recorder().record_count())[1] for _ in range(50)]
    assert counts[-1] == counts[1]


def resident_bytes():
    try:
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096
    except OSError:
        pytest.skip("there is no /proc to read the process's memory from")


def test_a_thousand_steps_leak_nothing():
    tower = Tower(2, 16)
    optimizer, budget = torch.optim.AdamW(tower.parameters(), fused=True), lowtide.Budget("min")

    def train(steps):
        for index in range(steps):
            with budget:
                tower.train_on(torch.randn(200 + index % 20, 16))
                optimizer.step()
                optimizer.zero_grad()
        gc.collect()
        # It keeps thousands of the attribute names that C++ code makes anew for each lookup.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return len(gc.get_objects()), tracemalloc.get_traced_memory()[0], resident_bytes()

    tracemalloc.start()
    try:
        objects, python_bytes, resident = train(200)
        first_peak = budget.last.peak_bytes
        midway, later = train(500), train(500)
    finally:
        tracemalloc.stop()
    assert budget.last.recomputed_ops > 0
    assert budget.last.peak_bytes == pytest.approx(first_peak, rel=0.2)
    assert later[0] - objects < 100
    # A table from before tracing may be reallocated once, but a leak shows in both halves.
    assert min(midway[1] - python_bytes, later[1] - midway[1]) < 4 * 1024
    assert later[2] - resident < 4 * MIB
    assert session.recorder().record_count() == 0


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("forced", [False, True])
def test_a_hundred_thousand_ops_replay_in_linear_work(forced, monkeypatch):
    monkeypatch.setenv("LOWTIDE_FORCE_REPLAY", str(int(forced)))
    count, x = 100_000, torch.rand(64, requires_grad=True)

    def train():
        x.grad, h = None, x
        for _ in range(count // 2):
            h = h.sin() * 1.0001
        records = session.recorder().record_count()
        h.sum().backward()
        return x.grad, records

    expected, _ = train()
    with lowtide.Budget(extra="min") as budget:
        found, records = train()
    assert torch.equal(found, expected)
    assert records < 3 * count
    assert count / 2 < budget.last.recomputed_ops < 5 * count
    # Autograd itself keeps each 1.0001 as a float64 tensor, which is 3% of the plain peak.
    assert budget.last.peak_bytes - count // 2 * 8 < budget.last.plain_peak_bytes / 200
    assert "at least" in str(budget.last)
