"""Whole models train to identical weights on CUDA, in 60% of their plain peak."""

import contextlib
import gc

import lowtide
import pytest
import torch
from harness import (
    DEVICE,
    IS_DETERMINISTIC,
    Counting,
    Plain,
    Tower,
    assert_no_worse_than_checkpointing,
    outcome,
)
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA, or the mock GPU")


@pytest.fixture(autouse=True)
def strict_determinism():
    """Fused attention keeps its atomics where deterministic mode only warns."""
    torch.use_deterministic_algorithms(IS_DETERMINISTIC)
    yield
    torch.use_deterministic_algorithms(IS_DETERMINISTIC, warn_only=True)


def language_model(family, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, vocab_size=128, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)

    def loss():
        tokens = torch.randint(128, (64, 64))
        return model(tokens, labels=tokens).loss

    return model, loss


def llama():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return language_model(
        "llama", hidden_size=64, intermediate_size=192, num_hidden_layers=6, **heads
    )


def gpt2():
    dropouts = {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}
    return language_model("gpt2", n_embd=64, n_head=2, n_layer=4, n_positions=64, **dropouts)


def convolutions(inputs, outputs):
    def stage(inputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.SiLU()

    return nn.Sequential(*stage(inputs), *stage(outputs))


class UNetLevel(nn.Module):
    def __init__(self, inputs, width, depth):
        super().__init__()
        self.before, self.after = convolutions(inputs, width), convolutions(2 * width, width)
        self.below = UNetLevel(width, 2 * width, depth - 1) if depth else None
        self.below = self.below or convolutions(width, 2 * width)
        self.up = nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1)

    def forward(self, x):
        skip = self.before(x)
        return self.after(torch.cat([skip, self.up(self.below(functional.max_pool2d(skip, 2)))], 1))


def unet():
    model = nn.Sequential(UNetLevel(3, 8, depth=1), nn.Conv2d(8, 3, 1))

    def loss():
        images = torch.randn(32, 3, 64, 64)
        return functional.mse_loss(model(images), images)

    return model, loss


def two_streams():
    model, side = nn.ModuleList([Tower(4), Tower(4)]), torch.cuda.Stream()

    def loss():
        x, main = torch.randn(4096, 64), torch.cuda.current_stream()
        side.wait_stream(main)
        x.record_stream(side)
        with torch.cuda.stream(side):
            # A real device then runs this tower late, so that a missing wait shows.
            torch.cuda._sleep(10**7)
            left = model[0](x)
        right = model[1](x)
        main.wait_stream(side)
        left.record_stream(main)
        return left * right

    return model, loss


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("build", [llama, gpt2, unet, two_streams])
def test_three_adamw_steps(build, autocast):
    peaks = {}

    def train(block):
        gc.collect()
        model, loss_of_a_batch = build()
        optimizer = torch.optim.AdamW(model.parameters())
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            with block:
                with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                    loss = loss_of_a_batch()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        peaks[block] = torch.cuda.max_memory_allocated()
        assert all(weight.isfinite().all() for weight in model.parameters())
        return dict(model.state_dict())

    plain = contextlib.nullcontext()
    expected = Plain(train, plain)
    limit = int(0.6 * peaks[plain])
    block = Counting(lowtide.Budget(limit))
    expected.assert_matches(outcome(train, block))
    assert peaks[block] <= limit
    assert block.recomputed_ops > 0


@pytest.mark.parametrize("build", [llama, gpt2, unet])
def test_min_and_checkpoint_are_no_worse_than_checkpointing(build):
    model, loss = build()
    stacks = [it for it in model.modules() if isinstance(it, nn.ModuleList)]
    stages = [it for it in model.modules() if isinstance(it, nn.Sequential) and it is not model]
    assert_no_worse_than_checkpointing(
        model, stacks[0] if stacks else stages, lambda: loss().backward(), steps=2
    )
