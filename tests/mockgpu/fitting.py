"""`"auto"` fits whatever checkpointing fits. `test_mock_gpu.py` runs this, with sizes only."""

import contextlib
import gc
import os
import random
import subprocess
import sys
import warnings

import lowtide
import pytest
import torch
import torch.nn.functional as F
from lowtide._torch import segments
from scenarios import MIB, set_capacity
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, UNIT = 1024, 256


class Decoder(nn.Module):
    opens_alike = False

    def __init__(self, words, checkpoints):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        self.layers, self.checkpoints = nn.ModuleList(self.layer() for _ in range(8)), checkpoints

    @staticmethod
    def layer():
        wide = nn.Linear(WIDTH, 5 * WIDTH), nn.GELU(), nn.Linear(5 * WIDTH, WIDTH)
        return nn.Sequential(nn.LayerNorm(WIDTH), *wide, nn.Dropout(0.1))

    def forward(self, tokens):
        # As with a timestep or a class, the first op does not tell how long the step is.
        offset = self.head.bias.sum() if self.opens_alike else None
        h = self.embed(tokens) if offset is None else self.embed(tokens) + offset
        for layer in self.layers:
            h = h + (checkpoint(layer, h, use_reentrant=False) if self.checkpoints else layer(h))
        return F.cross_entropy(self.head(h).float(), tokens)


def set_expandable(is_on):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    train(512, [UNIT], checkpoints=True)
    gc.collect()
    gc.freeze()


@pytest.fixture(params=[False, True], ids=["fixed", "expandable"])
def allocator(request):
    set_expandable(request.param)
    yield
    set_expandable(False)


def train(words, lengths, checkpoints, budget=None):
    """Returns how many requests the device refused in each step."""
    set_capacity(3072 * MIB)
    with torch.device("cuda"):
        model = Decoder(words, checkpoints).bfloat16()
    optimizer, counts = torch.optim.AdamW(model.parameters(), fused=True), []
    with budget.attach(model) if budget else contextlib.nullcontext(), warnings.catch_warnings():
        warnings.simplefilter("error")
        for length in lengths:
            torch.cuda.reset_accumulated_memory_stats()
            model(torch.zeros(length, dtype=torch.long, device="cuda")).backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(torch.cuda.memory_stats()["num_ooms"])
    return counts


def longest_with_checkpointing(words):
    low, high = 0, 256 * UNIT
    while high - low > UNIT:
        middle = (low + high) // 2
        try:
            train(words, [middle] * 3, checkpoints=True)
            low = middle
        except torch.OutOfMemoryError:
            high = middle
    return low


# The peak is at the logits with many words, and in the layers with few.
@pytest.mark.parametrize("words", [32000, 512])
@pytest.mark.usefixtures("allocator")
def test_auto_trains_every_length_that_checkpointing_does(words):
    longest = longest_with_checkpointing(words)
    with pytest.raises(torch.OutOfMemoryError):
        train(words, [longest] * 3, checkpoints=False)
    changing = [longest // 3, *random.Random(0).sample(range(longest // 2, longest), 4), longest]
    for checkpoints in (False, True):
        for eighths in (5, 7, 8):
            train(words, [longest * eighths // 8] * 3, checkpoints, lowtide.Budget())
        train(words, changing, checkpoints, lowtide.Budget())


@pytest.mark.usefixtures("allocator")
def test_a_long_step_fits_after_short_ones_that_went_unrecorded(monkeypatch):
    monkeypatch.setattr(Decoder, "opens_alike", True)
    longest = longest_with_checkpointing(512)
    train(512, [1500] * 4 + [longest], checkpoints=False, budget=lowtide.Budget())


@pytest.mark.parametrize("limit", ["1GiB", "auto"])
def test_a_request_that_could_never_be_served_frees_nothing(limit):
    set_capacity(3072 * MIB)
    budget, x = lowtide.Budget(limit), torch.randn(2**19, device="cuda", requires_grad=True)
    with budget:
        loss = (x * 2).sin().sin().sin().sin().sum()
        with pytest.raises(torch.OutOfMemoryError):
            torch.UntypedStorage(2**40, device="cuda")
        loss.backward()
    assert budget.last.recomputed_ops == 0


def test_a_limit_above_the_card_comes_down_until_nothing_is_refused():
    counts = train(512, [16384] * 6, checkpoints=False, budget=lowtide.Budget("12GiB"))
    assert counts[0] > 0 == counts[-1]


SCRIPT = """
import torch
net = torch.nn.Linear(8, 8).cuda()
for _ in range(2):
    net(torch.ones(2**20, 8, device="cuda")).sum().backward()
print(any(it["is_expandable"] for it in torch.cuda.memory_snapshot()))
"""


def test_lowtide_run_turns_expandable_segments_on_and_says_so_once(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    env = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    command = [sys.executable, "-m", "lowtide", "run", tmp_path / "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=True)
    assert done.stdout == "True\n"
    assert done.stderr.count("turned on CUDA's expandable segments") == 1


@pytest.mark.parametrize("choice", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "a call"])
def test_the_users_own_setting_wins(choice, monkeypatch):
    torch._C._accelerator_setAllocatorSettings("")
    if choice == "a call":
        set_expandable(False)
    else:
        monkeypatch.setenv(choice, "expandable_segments:False")
    assert not segments.expand_by_default(torch.device("cuda", 0))
    assert not segments.are_expandable()
