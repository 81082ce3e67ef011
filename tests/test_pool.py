"""The caching pool under the CPU allocator, `simulate_oom`, and the allocator's two switches."""

import gc
import sys

import lowtide
import pytest
import torch
from harness import MIB, Tower, bits, inside, outcome, peak_of, state_of
from lowtide import _native
from lowtide._torch import pool

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(sys.platform != "linux", reason="the allocator hook needs Linux"),
]


@pytest.fixture(autouse=True)
def no_earlier_budget():
    gc.collect()


def block_of(mebibytes):
    return torch.ones(mebibytes * MIB, dtype=torch.uint8)


def faults_during(step):
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def resident_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024


def test_a_later_step_has_few_page_faults_although_its_sizes_differ():
    budget = lowtide.Budget(extra="200MiB")
    first = faults_during(inside(budget, lambda: [block_of(40) for _ in range(3)]))
    assert faults_during(inside(budget, block_of, 110)) < first / 20


def test_the_cache_counts_against_the_limit_and_goes_with_the_budget():
    block_of(1)
    budget = lowtide.Budget(extra="128MiB")
    with budget:
        before = resident_bytes()
        blocks = [block_of(size) for size in (40, 1) * 3]
        del blocks[::2]
        assert resident_bytes() - before > 100 * MIB
        blocks.append(block_of(100))  # It fits no gap.
        assert resident_bytes() - before < 132 * MIB
    assert bool(blocks[0].all())
    del blocks, budget
    gc.collect()
    assert resident_bytes() - before < 8 * MIB


def test_a_simulated_card_runs_a_step_that_needs_recomputation():
    model, x = Tower(), torch.randn(2048, 64)

    def step(block):
        model.zero_grad()
        inside(block, model.train_on, x)()
        return state_of(model)

    budget = lowtide.Budget(extra="20MiB", simulate_oom=True)
    assert outcome(step, budget) == outcome(step, torch.enable_grad())
    assert peak_of(inside(budget, model.train_on, x)) <= 20 * MIB < budget.last.plain_peak_bytes


def test_a_simulated_card_runs_out_of_memory_at_once_and_the_next_step_works():
    model, x = Tower(), torch.randn(2048, 64)
    budget = lowtide.Budget(extra="4MiB", simulate_oom=True)

    def too_large():
        with pytest.raises(lowtide.BudgetError, match="DefaultCPUAllocator: can't allocate memory"):
            inside(budget, model.train_on, x)()

    assert peak_of(too_large) <= 4 * MIB
    assert len(block_of(64)) == 64 * MIB
    model.zero_grad()
    inside(budget, model.train_on, x[:128])()
    assert all(it.grad is not None for it in model.parameters())


def test_running_out_of_memory_can_be_caught_inside_the_block():
    with lowtide.Budget(extra="4MiB", simulate_oom=True) as budget:
        with pytest.raises(RuntimeError, match="you tried to allocate 5242880 bytes"):
            block_of(5)
        block_of(3)
    assert budget.last.peak_bytes < 4 * MIB


class Large(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return int(block_of(32).all()), _native.cached_bytes()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_have_no_limit_and_no_cache():
    loader = torch.utils.data.DataLoader(Large(), num_workers=1, multiprocessing_context="fork")
    with lowtide.Budget(extra="8MiB", simulate_oom=True):
        block_of(4)
        assert [[int(it) for it in row] for row in loader] == [[1, 0], [1, 0]]


def test_simulate_oom_says_what_it_needs(monkeypatch):
    with pytest.raises(ValueError, match="needs a limit"):
        lowtide.Budget("min", simulate_oom=True)
    monkeypatch.setattr(_native, "hook_pool", lambda: False)
    with pytest.raises(RuntimeError, match="needs lowtide's allocator hook"):
        lowtide.Budget("1GiB", simulate_oom=True).__enter__()


@pytest.mark.parametrize("size", [7, MIB + 3])
@pytest.mark.parametrize("pattern", [b"\xff", b"\x01\x02", b"\x00\x00\xc0\x7f"])
def test_poison_fills_new_blocks(size, pattern):
    with lowtide.Budget(extra="64MiB"), pool.poisoned(pattern):
        with pool.poisoned(b"\x00"):
            assert not torch.empty(size, dtype=torch.uint8).any()
        assert bits(torch.empty(size, dtype=torch.uint8)).data == (pattern * size)[:size]
    assert _native.set_poison(None) is None


def test_uncounted_blocks_are_neither_limited_nor_charged():
    with lowtide.Budget(extra="4MiB", simulate_oom=True) as budget:
        with pool.uncounted():
            reference = block_of(64)
        kept = block_of(2)
        del reference
        block_of(1)
    assert len(kept) + MIB <= budget.last.peak_bytes < 4 * MIB
