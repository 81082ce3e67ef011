"""How long full-size models wait for the planner, on the mock GPU.

usage: python planning.py [flux] [wan-vae] [llama-8b]

It exits with 1 if a step waits more than 2 s, or `floor_bytes` or `tradeoff()` takes more than 5 s.
"""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import lowtide
import torch

GIB = 2**30
LONGEST_WAIT, LONGEST_QUERY = 2.0, 5.0
MOCK = Path(__file__).parents[1] / "tests" / "mockgpu" / "run"
Loss = Callable[[], torch.Tensor]


def with_adapters(model: torch.nn.Module) -> torch.nn.Module:
    import peft

    config = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear")
    return peft.inject_adapter_in_model(config, model).train()


def flux() -> tuple[torch.nn.Module, Loss]:
    """FLUX.1 with LoRA, on two images of 1024 x 1024."""
    from diffusers import FluxTransformer2DModel

    model = with_adapters(FluxTransformer2DModel())
    image, text, pooled = torch.randn(2, 4096, 64), torch.randn(2, 512, 4096), torch.randn(2, 768)
    inputs = image, text, pooled, torch.rand(2), torch.rand(4096, 3), torch.zeros(512, 3)
    return model, lambda: (model(*inputs).sample - image).float().square().mean()


def wan_vae() -> tuple[torch.nn.Module, Loss]:
    """The decoder of Wan 2.1, frozen, for 81 frames of 480 x 832."""
    from diffusers import AutoencoderKLWan

    model = AutoencoderKLWan().requires_grad_(False)
    model.latents = torch.nn.Parameter(torch.randn(1, 16, 21, 60, 104))
    return model, lambda: model.decode(model.latents).sample.float().mean()


def llama_8b() -> tuple[torch.nn.Module, Loss]:
    """Llama 3 8B with LoRA, on 8,192 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM, masking_utils

    # The mock reads zeros, so every position would look like the start of a packed sequence.
    masking_utils.find_packed_sequence_indices = lambda positions: None
    config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    model, tokens = with_adapters(LlamaForCausalLM(config)), torch.zeros(1, 8192, dtype=torch.long)
    return model, lambda: model(tokens, labels=tokens, use_cache=False).loss


MODELS = {"flux": flux, "wan-vae": wan_vae, "llama-8b": llama_8b}


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def wait_of_a_step(budget: lowtide.Budget, loss: Loss) -> float:
    """The planner runs on entry, at the first op, and once the last gradient is in."""
    anchor, clock = torch.ones((), requires_grad=True), [time.process_time()]
    anchor.register_hook(lambda _: clock.append(time.process_time()))
    with contextlib.suppress(lowtide.BudgetError), budget:
        first = anchor * 1
        clock.append(time.process_time())
        (loss() + first).backward()
    entering, begun, ending = clock
    return begun - entering + time.process_time() - ending


def measure(name: str) -> bool:
    """Prints a row for each limit, and returns whether all of them are fast enough."""
    model, loss = MODELS[name]()

    def row(title: str, budget: lowtide.Budget, steps: int = 3) -> bool:
        waits = []
        # The second step has a quick plan, and the third its polish.
        for _ in range(steps):
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            waits.append(wait_of_a_step(budget, loss))
        with contextlib.redirect_stdout(None):
            queries = seconds(lambda: budget.last.floor_bytes), seconds(budget.tradeoff)
        print(
            f"{name} under {title}: waits of {', '.join(f'{it:.2f}' for it in waits)} s, "
            f"floor_bytes {queries[0]:.2f} s, tradeoff() {queries[1]:.2f} s; "
            f"peak {torch.cuda.max_memory_allocated() / GIB:.2f} GiB, "
            f"floor {budget.last.floor_bytes / GIB:.2f} GiB, "
            f"{budget.last.recomputed_ops} ops recomputed",
            flush=True,
        )
        return max(waits) <= LONGEST_WAIT and max(queries) <= LONGEST_QUERY

    lowest = lowtide.Budget("min")
    rows = [row('"min"', lowest), row('"auto"', lowtide.Budget("auto"))]
    floor = lowest.last.floor_bytes
    # Offloading would make these limits easy, and leave the weights away for the next row.
    rows.append(row("1.2 times its floor", lowtide.Budget(int(1.2 * floor), host=0)))
    rows.append(row("its floor", lowtide.Budget(floor, host=0)))
    rows.append(row("half its floor", lowtide.Budget(floor // 2, host=0), steps=1))
    return all(rows)


def main() -> None:
    if "MOCK_CUDA_BYTES" not in os.environ:
        os.environ["MOCK_CUDA_BYTES"] = str(79 * GIB)
        os.execv(MOCK, [MOCK, sys.executable, *sys.argv])
    torch.backends.cudnn.enabled = False
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    passed = []
    for name in sys.argv[1:] or MODELS:
        passed.append(measure(name))
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
