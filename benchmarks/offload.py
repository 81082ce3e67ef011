"""What offloading costs.

usage: python offload.py disk [FOLDER]
       ../tests/mockgpu/run python offload.py streaming|activations

`disk` fine-tunes all of distilgpt2 with AdamW on the CPU, plainly and with a folder to offload to.
Each run has a process of its own, whose resident memory the system reports.

`streaming` trains LoRA adapters of Llama 8B with its frozen weights in host memory, on the mock
GPU. `activations` trains them with the weights on the card, and with and without host memory for
activations. Their times are simulated, for a card of 100 TFLOP/s and a bus of 25 GB/s.
"""

import contextlib
import ctypes
import hashlib
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable

import lowtide
import torch
from meter import MIB, resident_growth

STEPS = 5
GIB = 1024 * MIB


def fine_tune(limit: str | None, folder: str) -> tuple[int, float, str]:
    """The growth of resident memory, the seconds of the best step, and a digest of the weights."""
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-5), []
    budget = limit and lowtide.Budget(limit, disk=folder)

    def train() -> None:
        for _ in range(STEPS):
            tokens, started = torch.randint(50257, (2, 256)), time.perf_counter()
            with budget or contextlib.nullcontext():
                model(tokens, labels=tokens, use_cache=False).loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            seconds.append(time.perf_counter() - started)

    growth, digest = resident_growth(train), hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().numpy())
    return growth, min(seconds), digest.hexdigest()


def disk(folder: str = ".") -> None:
    runs = {}
    for limit in (None, "800MiB", "min"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            growth, seconds, digest = runs[limit] = pool.apply(fine_tune, (limit, folder))
        _, plain_seconds, expected = runs[None]
        print(
            f"{limit or 'plain':6} grows by {growth / MIB:4.0f} MiB, {seconds:4.1f} s a step "
            f"({seconds / plain_seconds:.2f}), {'identical' if digest == expected else 'DIFFERENT'}"
        )


def llama_on_the_mock() -> tuple[torch.nn.Module, Callable[[int], torch.Tensor]]:
    import fits
    from lowtide._torch import devices

    fits.prepare(is_expandable=False)
    ctypes.CDLL(None).mock_set_capacity(ctypes.c_size_t(80 * GIB))
    card = devices.require("cuda")
    # Fifty of an A100's multiprocessors.
    card.hardware, card.link_speed = (80, 50, *card.hardware[2:]), 25.0
    return fits.llama(True, False, False)


def streaming() -> None:
    model, loss = llama_on_the_mock()
    weights = sum(it.numel() for it in model.parameters())
    budget = lowtide.Budget("8GiB")
    for length in (2048, 4096, 8192):
        for _ in range(STEPS + 1):
            with budget:
                loss(length).backward()
                model.zero_grad()
        # A frozen weight takes two operations a token in forward, and two in backward.
        products, last = 4 * weights * length / 100e12, budget.last
        print(
            f"{length} tokens: {last.host_bytes / GIB:.1f} GiB in host memory, and "
            f"{last.wait_seconds:.2f} s of waiting, or {last.wait_seconds / products:.0%} of the "
            f"{products:.2f} s of a plain step's products"
        )


def activations() -> None:
    model, loss = llama_on_the_mock()
    for limit, host in itertools.product(("40GiB", "24GiB"), (0, "64GiB")):
        budget = lowtide.Budget(limit, host=host)
        for _ in range(2 * STEPS):
            with budget:
                loss(8192).backward()
                model.zero_grad()
        last = budget.last
        print(f"{budget}: {last.host_bytes / GIB:.1f} GiB in host memory, {last.slowdown:+.1%}")


if __name__ == "__main__":
    {"disk": disk, "streaming": streaming, "activations": activations}[sys.argv[1]](*sys.argv[2:])
