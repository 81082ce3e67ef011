"""Which lengths of full-size jobs train on a card, under checkpointing and under `"auto"`.

usage: ../tests/mockgpu/run python fits.py [--expandable] [--points N] [JOB ...]

It finds the longest length that the model's own checkpointing fits. Then it tries a grid up to that
length under a budget, with that checkpointing off and on, and then two longer ones.
Each trial trains three steps in a new process, on the mock GPU without values.
"""

import argparse
import ctypes
import functools
import math
import os
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import lowtide
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

# These would start CUDA, which a forked trial could then not use.
with mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0):
    import peft
    import transformers
    import transformers.masking_utils
    from diffusers import FluxTransformer2DModel
    from transformers import LlamaForCausalLM, Qwen2ForCausalLM

GIB = 2**30
# What a context takes of a card.
OVERHEAD = GIB // 2
# Lengths are multiples of this.
UNIT = 256
# No model here takes more tokens.
CONTEXT = 131072

QWEN = transformers.Qwen2Config(
    vocab_size=151936, hidden_size=1536, intermediate_size=8960, num_hidden_layers=28,
    num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True, use_cache=False,
)  # fmt: skip
LLAMA = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, use_cache=False,
)  # fmt: skip

# A model, and its loss at a length.
Built = tuple[torch.nn.Module, Callable[[int], torch.Tensor]]


def language_model(
    kind: type, config: object, lora: bool, chunks: bool, checkpoints: bool
) -> Built:
    with torch.device("cuda"):
        model = kind._from_config(config, dtype=torch.bfloat16).train()
        if lora:
            adapter = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
            peft.get_peft_model(model, adapter)
    if checkpoints:
        model.activation_checkpointing_enable()

    def part(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model.lm_head(rows).float(), labels, reduction="sum")

    def loss(length: int) -> torch.Tensor:
        ids = torch.ones(1, length, dtype=torch.long, device="cuda")
        if not chunks:
            return model(ids, labels=ids).loss
        hidden = model.model(ids).last_hidden_state[0, :-1]
        pairs = zip(hidden.split(256), ids[0, 1:].split(256), strict=True)
        return sum(checkpoint(part, *pair, use_reentrant=False) for pair in pairs) / length

    return model, loss


def flux(checkpoints: bool) -> Built:
    """Its weights are converted while the card is still large, as if they had been loaded so."""
    with torch.device("cuda"):
        torch.set_default_dtype(torch.bfloat16)
        model = FluxTransformer2DModel().train().requires_grad_(False)
        torch.set_default_dtype(torch.float32)
        targets = ["to_q", "to_k", "to_v", "to_out.0"]
        model.add_adapter(peft.LoraConfig(r=16, target_modules=targets))
    lowtide.fp8.convert(model, store_frozen=True)
    torch.cuda.empty_cache()
    if checkpoints:
        model.enable_gradient_checkpointing()

    def loss(length: int) -> torch.Tensor:
        ones = functools.partial(torch.ones, device="cuda", dtype=torch.bfloat16)
        inputs = (1, length, 64), (1, 512, 4096), (1, 768), (1,), (length, 3), (512, 3)
        return model(*map(ones, inputs)).sample.float().square().mean()

    return model, loss


@dataclass
class Job:
    card: int
    build: Callable[[bool], Built]


qwen = functools.partial(language_model, Qwen2ForCausalLM, QWEN)
llama = functools.partial(language_model, LlamaForCausalLM, LLAMA)
JOBS = {
    "qwen-lora": Job(12 * GIB, functools.partial(qwen, True, False)),
    "qwen-lora-chunked": Job(12 * GIB, functools.partial(qwen, True, True)),
    "llama-lora-chunked": Job(24 * GIB, functools.partial(llama, True, True)),
    "qwen-full": Job(24 * GIB, functools.partial(qwen, False, False)),
    "flux-lora": Job(24 * GIB, flux),
}


def train(job: Job, length: int, checkpoints: bool, budget: lowtide.Budget | None) -> None:
    set_capacity = ctypes.CDLL(None).mock_set_capacity
    set_capacity(ctypes.c_size_t(80 * GIB))
    model, loss = job.build(checkpoints)
    set_capacity(ctypes.c_size_t(job.card - OVERHEAD))
    weights = [it for it in model.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    if budget:
        budget.attach(model)
    for _ in range(3):
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(length)
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def fits(job: Job, length: int, checkpoints: bool, has_budget: bool) -> bool:
    budget = functools.partial(lowtide.Budget, host=0) if has_budget else lambda: None
    return in_new_process(lambda: train(job, length, checkpoints, budget()))


def in_new_process(trial: Callable[..., None], *arguments: object) -> bool:
    """Whether it has ended without running out of memory."""
    if os.fork() == 0:
        try:
            trial(*arguments)
        except torch.OutOfMemoryError:
            os._exit(1)
        except BaseException:
            traceback.print_exc()
            os._exit(2)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status not in (0, 1):
        raise SystemExit(f"a trial ended with status {status}; its traceback is above")
    return status == 0


def longest(trial: Callable[[int], bool]) -> int:
    """By bisection on a logarithmic scale, to within a 32nd."""
    if not trial(UNIT):
        return 0
    if trial(CONTEXT):
        return CONTEXT
    low, high = UNIT, CONTEXT
    while high - low > max(UNIT, low // 32):
        middle = max(math.isqrt(low * high) // UNIT * UNIT, low + UNIT)
        low, high = (middle, high) if trial(middle) else (low, middle)
    return low


def compare(name: str, points: int) -> None:
    trial = functools.partial(fits, JOBS[name])
    theirs = longest(lambda length: trial(length, True, False))
    grid = [theirs * point // points // UNIT * UNIT for point in range(1, points + 1)]
    failures = [[it for it in grid if not trial(it, also, True)] for also in (False, True)]
    beyond = [theirs * quarters // 4 // UNIT * UNIT for quarters in (5, 6)]
    ours = [it for it in beyond if trial(it, False, True)]
    print(f"{name}: checkpointing fits {theirs}; of {beyond}, auto fits {ours}")
    print(f"  of {grid}, auto fails at {failures[0]}, and with checkpointing at {failures[1]}")


def prepare(is_expandable: bool) -> None:
    # The mock reads zeros, so every position would look like the start of a packed sequence.
    transformers.masking_utils.find_packed_sequence_indices = lambda positions: None
    torch.backends.cudnn.enabled = False
    warnings.filterwarnings("ignore", "nvmlDeviceGetGpuFabricInfoV")  # The mock has no fabric.
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_expandable}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="|".join(JOBS))
    parser.add_argument("--expandable", action="store_true")
    parser.add_argument("--points", type=int, default=4)
    args = parser.parse_args()
    prepare(args.expandable)
    for name in args.jobs or JOBS:
        compare(name, args.points)


if __name__ == "__main__":
    main()
