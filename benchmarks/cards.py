"""The longest sequence that each card trains on, for full-size jobs.

usage: ../tests/mockgpu/run python cards.py [JOB ...]

Each trial trains three steps in a new process, on the mock GPU without values. All ways have
expandable segments.

  checkpointing  The model's own, around each block.
  by hand        That, with the blocks' inputs in host memory, a loss in chunks of 256 rows, and
                 each weight's update inside backward, which gives up clipping.
  lowtide        The plain code under `lowtide run --host 200GiB`.
  inexact        The same with `--inexact`, which changes bits as a chunked loss does.
"""

import contextlib
import ctypes
import functools
import sys

import fits
import torch
from fits import GIB, OVERHEAD
from lowtide._run.script import Options, Run

# The model, whether it has LoRA adapters, and the cards in GiB.
JOBS = {
    "qwen-lora": (fits.qwen, True, (8, 24)),
    "qwen-full": (fits.qwen, False, (8, 24)),
    "llama-lora": (fits.llama, True, (12, 24)),
    "llama-full": (fits.llama, False, (24, 80)),
}
WAYS = ("checkpointing", "by hand", "lowtide", "inexact")


def update_in_backward(weights: list[torch.Tensor]) -> None:
    optimizers = {it: torch.optim.AdamW([it], fused=True) for it in weights}

    def update(weight: torch.Tensor) -> None:
        optimizers[weight].step()
        weight.grad = None

    for weight in weights:
        weight.register_post_accumulate_grad_hook(update)


def train(job: str, card: int, way: str, length: int) -> None:
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(card * GIB - OVERHEAD))
    (build, lora, _), is_by_hand, is_ours = JOBS[job], way == "by hand", way in WAYS[2:]
    if is_ours:
        Run(Options(None, None, "200GiB", None, way == "inexact", False, None, False)).attach()
    model, loss = build(lora, is_by_hand, not is_ours)
    weights = [it for it in model.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    if is_by_hand:
        update_in_backward(weights)
    for _ in range(3):
        with torch.autograd.graph.save_on_cpu() if is_by_hand else contextlib.nullcontext():
            value = loss(length)
        value.backward()
        if not is_by_hand:
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    fits.prepare(is_expandable=True)
    for job in sys.argv[1:] or JOBS:
        for card in JOBS[job][2]:
            for way in WAYS:
                trial = functools.partial(fits.in_new_process, train, job, card, way)
                print(f"{job} on {card} GiB, {way}: {fits.longest(trial)} tokens", flush=True)
