"""Profiles and estimates against PyTorch's real allocator, on the mock GPU."""

import contextlib
import functools
import gc
import json
import subprocess
import sys

import losses
import lowtide
import pytest
import torch
from scenarios import MIB, empty_device, set_capacity  # noqa: F401
from training import Encoder, Pretrained, training

CUDA = torch.device("cuda")
LLAMA = {"intermediate_size": 1376, "vocab_size": 4000, "use_cache": False}


def peaks_of(train):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(CUDA)
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def fits(path, capacity):
    command = [sys.executable, "-m", "lowtide", "fits", "--json", path, "--capacity", str(capacity)]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def kinds_of(measurement):
    return {row.name: row.at_peak for row in measurement.by("kind")}


@pytest.mark.parametrize("limit", [None, "800MiB"])
def test_a_profile_has_the_allocators_own_peaks(limit):
    budget = lowtide.Budget(limit) if limit else contextlib.nullcontext()
    earlier = torch.empty(30 * MIB, dtype=torch.uint8, device=CUDA)
    with lowtide.profile() as profile:
        peaks = peaks_of(training(Encoder, around=lambda: budget))
    assert (profile.device, profile.peak_active, profile.peak_reserved) == ("cuda:0", *peaks)
    assert profile.notes == []
    kinds = kinds_of(profile)
    # Under a budget the peak may come in the first step, before there is any state.
    assert max(profile.over_time()["optimizer"]) == pytest.approx(2 * kinds["weights"], rel=0.05)
    assert kinds["activations"] > 200 * MIB
    assert kinds["other"] == pytest.approx(earlier.nbytes, abs=MIB)
    assert all("training.py" in row.name for row in profile.by("line") if row.allocated > 31 * MIB)
    assert max(profile.over_time()["gradients"]) == pytest.approx(kinds["weights"], rel=0.05)
    assert not torch._C._cuda_isHistoryEnabled()


def test_a_profile_that_ran_out_of_memory_tells_what_would_fit(tmp_path):
    set_capacity(800 * MIB)
    with pytest.raises(torch.OutOfMemoryError), lowtide.profile() as profile:
        peaks_of(training(Encoder))
    profile.save(tmp_path / "step.lowtide")
    assert profile.peak_reserved == torch.cuda.max_memory_reserved()
    assert not fits(tmp_path / "step.lowtide", 800 * MIB)["fits"]


def test_a_refusal_that_a_budget_survives_is_not_the_end():
    set_capacity(800 * MIB)
    budget, before = lowtide.Budget("4GiB"), torch.cuda.memory_stats()["num_ooms"]
    with lowtide.profile() as profile:
        peaks_of(training(Encoder, steps=1, around=lambda: budget))
    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert "The step recovered each time" in " ".join(str(profile).split())


def test_a_trace_of_pytorchs_profiler_has_the_allocators_own_peaks(tmp_path):
    earlier = torch.empty(30 * MIB, dtype=torch.uint8, device=CUDA)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        peaks = peaks_of(training(Encoder, steps=1))
    profiler.export_chrome_trace(path := str(tmp_path / "trace.json"))
    command = [sys.executable, "-m", "lowtide", "report", "--json", "--device", "cuda", path]
    [found] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["devices"]
    assert (found["peak_active"], found["peak_reserved"]) == peaks
    assert peaks[0] > earlier.nbytes


def test_the_users_own_history_is_left_running():
    torch.cuda.memory._record_memory_history(context=None)
    try:
        with lowtide.profile() as profile:
            peaks = peaks_of(training(Encoder, steps=1))
        assert torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert (profile.peak_active, profile.peak_reserved) == peaks


def test_without_the_hook_a_profile_samples_the_device(monkeypatch):
    monkeypatch.setenv("LOWTIDE_NO_HOOK", "1")
    with lowtide.profile() as profile:
        active, reserved = peaks_of(training(Encoder))
    assert 0.8 * active < profile.peak_active <= 1.01 * active
    assert profile.peak_reserved == reserved
    assert kinds_of(profile)["activations"] > 500 * MIB


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (Encoder, (8, 512)),
        (functools.partial(Encoder, checkpoints=True, norm_first=True), (8, 509)),
        (functools.partial(Pretrained, "gpt2"), (3, 77)),
        (functools.partial(Pretrained, "llama", num_key_value_heads=2, **LLAMA), (4, 1024)),
    ],
)
def test_an_estimate_is_close_to_the_real_allocator(build, shape, dtype):
    train = training(build, shape, dtype)
    active, reserved = peaks_of(train)
    estimate = lowtide.estimate(train, capacity="16GiB")
    assert estimate.peak_active == pytest.approx(active, rel=0.01)
    assert estimate.peak_reserved == pytest.approx(reserved, rel=0.03)


BUFFERED = {
    "sort, many rows": lambda x: x.sort(0)[0],
    "sort, few rows": lambda x: x.view(64, -1).sort()[0],
    "sort, one row": lambda x: x.flatten().sort()[0],
    "topk": lambda x: x.flatten().topk(2**20)[0],
    "topk, many rows": lambda x: x.detach().view(-1, 512).topk(3)[0],
    "unfold": lambda x: torch.nn.functional.unfold(x.view(8, 1, 1024, 1024), 2),
    "wide attention": lambda x: torch.nn.functional.scaled_dot_product_attention(
        *[x.view(8, 32, 64, 512)] * 3
    ),
    "cdist": lambda x: torch.cdist(x[:2048, :64], x[:2048, :64].detach(), p=1),
    "counting": lambda x: (x > 0).sum(),
    "var": lambda x: x.var(0),
    "max": lambda x: x.max(0)[0],
    "cumsum": lambda x: x.t().cumsum(0),
    "indexing": lambda x: x.flatten()[torch.arange(2**23, device=x.device)],
    "mse": lambda x: torch.nn.functional.mse_loss(x.detach(), x.detach()),
    "pooling": lambda x: torch.nn.functional.avg_pool2d(x.t()[None].detach(), 8),
}


@pytest.mark.parametrize("work", BUFFERED.values(), ids=BUFFERED)
def test_an_estimate_counts_the_buffers_of_ops(work):
    def step(device):
        y = work(torch.empty(8192, 1024, device=device, requires_grad=True))
        if y.requires_grad:
            y.sum().backward()

    real, estimate = peaks_of(step)[0], lowtide.estimate(step, capacity="16GiB")
    assert estimate.fits and 0.98 * real <= estimate.peak_active <= 1.2 * real


def head(loss_of, budget):
    def train(device):
        with device:
            batch = losses.Batch(length=513, vocabulary=32768, width=64, dtype=torch.bfloat16)
            for _ in range(2):
                with budget:
                    batch.train(loss_of)

    return train


@pytest.mark.parametrize(
    ("loss", "exact", "most"),
    [
        (losses.shifted, True, 0.25),
        (losses.shifted, False, 0.1),
        (losses.dpo, True, 0.25),
        (losses.distilled_by_token, True, 0.25),
        (losses.distilled, False, 0.3),
        # Some op of these makes logits whole.
        (losses.distilled, True, 1),
        (losses.banned, True, 1),
        (losses.indexed, True, 1),
    ],
)
def test_an_estimates_floor_counts_tiling_where_it_holds(loss, exact, most):
    found = lowtide.estimate(head(loss, lowtide.Budget(host=0, exact=exact)), capacity="8GiB")
    budget = lowtide.Budget(found.floor_bytes, host=0, exact=exact)
    assert peaks_of(head(loss, budget))[0] <= found.floor_bytes <= most * found.peak_active


def test_an_estimates_floor_counts_a_cache_of_keys_and_values():
    def steps(budget):
        options = {**LLAMA, "use_cache": True, "num_hidden_layers": 12}
        build = functools.partial(Pretrained, "llama", **options)
        return training(lambda: build().requires_grad_(False).apply(thaw), around=lambda: budget)

    def thaw(module):
        if isinstance(module, torch.nn.Embedding):
            module.requires_grad_()

    floor = lowtide.estimate(steps(lowtide.Budget(host=0)), capacity="8GiB").floor_bytes
    assert peaks_of(steps(lowtide.Budget(floor, host=0)))[0] <= floor


def test_an_estimates_smallest_card_and_lowest_budget_hold():
    estimate = lowtide.estimate(training(Encoder), capacity="1GiB")
    budget = lowtide.Budget(estimate.floor_bytes)
    assert peaks_of(training(Encoder, steps=3, around=lambda: budget))[0] <= estimate.floor_bytes
    assert budget.last.floor_bytes <= estimate.floor_bytes < 1.3 * budget.last.floor_bytes
    small = functools.partial(Encoder, words=512)
    floor = lowtide.estimate(training(small), capacity="1GiB").floor_bytes
    budget = lowtide.Budget(floor)
    assert peaks_of(training(small, steps=3, around=lambda: budget))[0] <= floor
    assert floor == pytest.approx(budget.last.floor_bytes, rel=0.05)
    set_capacity(estimate.smallest_capacity * 102 // 100)
    peaks_of(training(Encoder))
    set_capacity(estimate.smallest_capacity * 98 // 100)
    with pytest.raises(torch.OutOfMemoryError):
        peaks_of(training(Encoder))
