"""What `test_mock_gpu.py` runs of models that are larger than the card, with sizes only."""

import ctypes
import gc
import os
from concurrent.futures import ThreadPoolExecutor

import lowtide
import pytest
import torch
from lowtide._run.script import Options, Run
from lowtide._torch import devices
from torch import nn
from torch.utils.checkpoint import checkpoint

MIB = 2**20


@pytest.fixture(autouse=True)
def card():
    gc.collect()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(512 * MIB))


def layers():
    """768 MiB of weights."""
    return nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(48)))


def built_on_the_card():
    with torch.device("cuda"):
        return layers()


def moved_to_the_card():
    with torch.device("meta"):
        return layers().to_empty(device="cpu").cuda()


# These come first, since a run serves its process to the end, and changes its allocator.
def test_temporaries_that_the_host_serves_count_only_while_they_live():
    @torch.library.custom_op("oversize::in_rounds", mutates_args=())
    def in_rounds(x: torch.Tensor) -> torch.Tensor:
        """Like the tiles of a loss, it takes far more in all than at any moment."""
        return sum(x.new_empty(it).sum() for it in [size] * 20 + [size * 5 // 9]) + x

    in_rounds.register_autograd(lambda ctx, grad: grad)
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(27)))
        x = torch.ones(8, 2048, requires_grad=True)
    model.requires_grad_(False)
    budget = lowtide.Budget(host="8GiB")
    for size in (1, 36 * MIB):  # noqa: B007
        with budget:
            in_rounds(model(x)).sum().backward()
    # Enough weights have left for the largest temporary, of 144 MiB, and the rest have stayed.
    assert 144 * MIB <= budget.last.host_bytes <= 256 * MIB


def test_a_refusal_spares_what_a_node_has_asked_for_and_a_profile_tells_what_left():
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16)))
    optimizer, budget = torch.optim.AdamW(model.parameters()), lowtide.Budget(host="8GiB")
    with lowtide.profile() as profile, budget.attach(model):
        for _ in range(2):
            model(torch.ones(256, 2048, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    states = [it[key] for it in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    segments = [(it["address"], it["total_size"]) for it in torch.cuda.memory_snapshot()]
    away = sum(all(not 0 <= it.data_ptr() - at < size for at, size in segments) for it in states)
    shown = " ".join(str(profile).split())
    assert f"offloaded optimizer state {16 * away}.0 MiB in {away} tensors" in shown
    assert "The step recovered each time" in shown


def test_weights_make_way_for_logits_that_fragments_keep_out():
    # Each weight is left alone in a large segment, so the card has room but no segment to give.
    weights, neighbours = nn.ParameterList(), []
    for _ in range(5):
        torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
        neighbours.append(torch.empty(48 * MIB, dtype=torch.uint8, device="cuda"))
        weights.append(torch.empty(4 * MIB, device="cuda"))
    neighbours.clear()
    head, labels = nn.Linear(64, 32768, device="cuda"), torch.zeros(1792, device="cuda").long()
    with lowtide.Budget() as budget:
        nn.functional.cross_entropy(head(torch.ones(1792, 64, device="cuda")), labels).backward()
    assert budget.last.tiled_bytes == 224 * MIB and budget.last.host_bytes >= 80 * MIB


def test_without_run_it_does_not_load():
    with pytest.raises(torch.OutOfMemoryError):
        built_on_the_card()


@pytest.mark.parametrize("load", [built_on_the_card, moved_to_the_card])
def test_a_model_loads_trains_and_evaluates_under_run(load, capfd):
    run = Run(Options(None, None, None, None, inexact=False, audit=False, report=None, force=False))
    run.attach()
    model = load()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.ones(256, 2048, device="cuda")).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            assert model(torch.ones(256, 2048, device="cuda")).is_cuda
    run.finish()
    summary = capfd.readouterr().err
    assert "mapping failed" not in summary
    assert "3 steps on cuda:0" in summary and "GiB in host memory" in summary
    assert summary.count("now live in host memory") == 1 and "FAILED" not in summary


@pytest.mark.parametrize(("rows", "least", "most"), [(256, 0.5, 10), (8192, 0, 0.05)])
def test_long_products_hide_the_streaming_of_frozen_weights(rows, least, most, monkeypatch):
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(16 << 30))
    monkeypatch.setattr(devices.require("cuda"), "link_speed", 25.0)
    model, x = built_on_the_card().requires_grad_(False), torch.ones(rows, 2048, device="cuda")
    budget = lowtide.Budget("min", host="16GiB")
    for _ in range(3):
        with budget:
            model(x.requires_grad_()).sum().backward()
    # The mock's card makes about 13.6 TFLOP/s in float32.
    seconds = 2 * 48 * 2 * rows * 2048**2 / 13.6e12
    assert least < budget.last.wait_seconds / seconds < most
    assert budget.last.host_bytes >= 768 * MIB


def test_transfers_that_overlap_add_at_most_a_third_to_the_lowest_peak():
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(16 << 30))
    x = torch.ones(16 * MIB, device="cuda", requires_grad=True)
    model, peaks = nn.Sequential(*[nn.GELU()] * 192), []
    budget = lowtide.Budget("min", host="64GiB")
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        with budget:
            torch.autograd.grad(model(x).sum(), x)
        peaks.append(torch.cuda.max_memory_allocated())
    assert max(peaks) <= peaks[0] * 4 / 3  # The first step overlaps nothing.


@pytest.mark.parametrize(("limit", "most"), [("900MiB", 1), ("1800MiB", 0.5)])
def test_a_size_for_host_makes_no_step_slower(limit, most, monkeypatch):
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(16 << 30))
    monkeypatch.setattr(devices.require("cuda"), "link_speed", 25.0)
    layer, x = nn.Linear(2048, 2048, device="cuda"), torch.ones(8192, 2048, device="cuda")
    model, slowdowns = nn.Sequential(*[layer, nn.GELU()] * 48), []
    for host in (0, "16GiB"):
        budget = lowtide.Budget(limit, host=host)
        for _ in range(6):
            with budget:
                model(x).sum().backward()
        slowdowns.append(budget.last.slowdown)
    assert slowdowns[1] <= most * slowdowns[0] * 1.01


@pytest.mark.parametrize("limit", ["min", "700MiB"])
def test_a_residual_stream_is_not_fetched_all_at_once(limit):
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(16 << 30))
    model, x = built_on_the_card().requires_grad_(False), torch.ones(4096, 2048, device="cuda")
    budget = lowtide.Budget(limit, host="16GiB")
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        with budget:
            hidden = x.requires_grad_()
            for layer in model:
                hidden = hidden + layer(hidden.sin()).cos()
            hidden.sum().backward()
    # The 48 layers' results take 32 MiB each.
    assert torch.cuda.max_memory_allocated() < 22 * 32 * MIB


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_the_first_step_makes_room_for_a_tied_table_behind_a_checkpoint(use_reentrant):
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(16 << 30))
    model, table = built_on_the_card()[:24], nn.Embedding(16384, 2048, device="cuda")
    ids = torch.zeros(256, dtype=torch.long, device="cuda")

    def step():
        with lowtide.Budget("640MiB"):
            torch.cuda.reset_peak_memory_stats()
            hidden = table(ids)
            for layer in model:
                hidden = checkpoint(
                    nn.Sequential(nn.GELU(), layer), hidden, use_reentrant=use_reentrant
                )
            (hidden @ table.weight.T).sum().backward()

    # A new thread numbers its nodes from 0, as autograd's does.
    with ThreadPoolExecutor() as pool:
        pool.submit(step).result()
    assert torch.cuda.max_memory_allocated() <= 640 * MIB


def test_state_is_taken_on_trust_beyond_the_machines_memory():
    gibs = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**30 + 4
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t((2 * gibs + 2) << 30))
    weights = [torch.empty(2**28, device="cuda", requires_grad=True) for _ in range(gibs)]
    optimizer = torch.optim.AdamW(weights, fused=True)
    with lowtide.Budget(host=f"{4 * gibs}GiB") as budget:
        sum(it.sin().sum() for it in weights).backward()
        optimizer.step()
    assert budget.last.host_bytes > gibs << 30
