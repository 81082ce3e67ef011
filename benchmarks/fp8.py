"""The figures of docs/fp8.md.

usage: python fp8.py codec | layers | compiled | launches | flux | curves OUT.svg

Set OMP_NUM_THREADS=1 for the page's timings.
`layers` needs torchao, and `flux` diffusers. `curves` trains on the text of Python's own help.
`launches` runs on the mock GPU: MOCK_CUDA_CC=90 tests/mockgpu/run python benchmarks/fp8.py launches
"""

import copy
import ctypes
import statistics
import sys
import time
from collections.abc import Callable

import lowtide
import torch
from lowtide._torch import fp8_kernels
from meter import MIB, peak_bytes
from torch import nn

RECIPES = ("tensorwise", "rowwise")


def median_times(steps: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The steps take turns, so that a busy moment hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            started = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def in_fp8(model: nn.Module, recipe: str) -> nn.Module:
    model = copy.deepcopy(model)
    lowtide.fp8.convert(model, recipe=recipe)
    return model


def codec_case(x: torch.Tensor, recipe: str) -> str:
    scheme, dims = fp8_kernels.scheme_of(recipe, False), 1 if recipe == "rowwise" else (0, 1)
    quantized = fp8_kernels.quantize(x, scheme)

    def eager_quantize() -> torch.Tensor:
        multipliers = 448 / x.abs().amax(dims, keepdim=True).float().clamp_min(1e-12)
        return (x * multipliers).to(torch.float8_e4m3fn)

    steps = {
        "quantise": lambda: fp8_kernels.quantize(x, scheme),
        "eager quantise": eager_quantize,
        "dequantise": lambda: fp8_kernels.dequantize(quantized, x.dtype),
        "eager dequantise": lambda: (quantized.as_float8().float() * quantized.scales).to(x.dtype),
    }
    times = median_times(steps, 15)
    return "".join(
        f"  {name} {times[name] * 1e3:5.2f} ms, {times['eager ' + name] / times[name]:4.1f}x"
        for name in ("quantise", "dequantise")
    )


def codec() -> None:
    for shape in (2048, 512), (4096, 4096):
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            for recipe in RECIPES:
                figures = codec_case(torch.randn(shape).to(dtype), recipe)
                print(f"{shape!s:13} {dtype!s:15} {recipe:10}{figures}")


def compare(models: dict[str, nn.Module]) -> None:
    x = torch.randn(2048, 512)

    def step(model: nn.Module) -> None:
        model(x).square().mean().backward()
        model.zero_grad()

    steps = {name: lambda model=model: step(model) for name, model in models.items()}
    times = median_times(steps, 9)
    peaks = {name: peak_bytes(step) for name, step in steps.items()}
    for name in steps:
        print(
            f"{name:20} {peaks[name] / MIB:5.1f} MiB {peaks[name] / peaks['float32']:.2f}"
            f" {times[name]:.3f} s {times[name] / times['float32']:.2f}"
        )


def sixteen_layers() -> dict[str, nn.Module]:
    plain = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))
    return {"float32": plain} | {recipe: in_fp8(plain, recipe) for recipe in RECIPES}


def layers() -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    models = sixteen_layers()
    for recipe in RECIPES:
        config = Float8LinearConfig.from_recipe_name(recipe)
        peer = convert_to_float8_training(copy.deepcopy(models["float32"]), config=config)
        models[f"torchao {recipe}"] = peer
    compare(models)


def compiled() -> None:
    compare({name: torch.compile(it, fullgraph=True) for name, it in sixteen_layers().items()})


def layer_step(recipe: str | None, case: str, width: int) -> Callable[[], object]:
    """Forward and backward of a square bfloat16 layer, whose input needs a gradient."""
    layer = nn.Linear(width, width, device="cuda", dtype=torch.bfloat16)
    layer.requires_grad_(case != "frozen")
    if recipe:
        lowtide.fp8.convert(layer, recipe=recipe, store_frozen=True)
    grad = torch.zeros(width, width, device="cuda", dtype=torch.bfloat16)
    leaf = grad.clone().requires_grad_()
    # Codes are shared for an activation that was just read, and never for a leaf.
    x = leaf * 2 if case == "shared" else leaf
    inputs = [x, *(it for it in layer.parameters() if it.requires_grad)]
    run = torch.compile(layer, fullgraph=True, dynamic=False) if case == "compiled" else layer
    return lambda: torch.autograd.grad(run(x), inputs, grad)


def launches() -> None:
    if not hasattr(ctypes.CDLL(None), "mock_launches"):
        sys.exit(__doc__)
    import mockcuda.triton_kernels

    def launches_of(step: Callable[[], object]) -> int:
        step()
        before = mockcuda.launches() + len(kernels)
        step()
        return mockcuda.launches() + len(kernels) - before

    print(f"{'':20} launches with products at 128 and 4,096 wide, and host time at 4,096")
    with mockcuda.triton_kernels.counted() as kernels:
        for case in "trained", "shared", "frozen", "compiled":
            steps = {it: layer_step(it, case, 4096) for it in (None, *RECIPES)}
            # A Triton kernel is not launched, so its host time would be missing.
            best = None if case == "compiled" else best_seconds(steps)
            for recipe, step in steps.items():
                small, large = launches_of(layer_step(recipe, case, 128)), launches_of(step)
                row = f"{case:8} {recipe or 'bfloat16':11} {small:3} {large:3}"
                if best:
                    row += f" {best[recipe] * 1e6:5.0f} us {best[recipe] / best[None]:4.1f}x"
                print(row)


def best_seconds(steps: dict[str | None, Callable[[], object]]) -> dict[str | None, float]:
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(15):
        for name, step in steps.items():
            started = time.process_time()
            for _ in range(50):
                step()
            best[name] = min(best[name], (time.process_time() - started) / 50)
    return best


def flux() -> None:
    from diffusers import FluxTransformer2DModel

    sizes = {"joint_attention_dim": 64, "pooled_projection_dim": 64, "axes_dims_rope": (8, 12, 12)}
    plain = FluxTransformer2DModel(1, 16, None, 2, 2, 32, 2, **sizes)
    plain.enable_gradient_checkpointing()
    image, text, pooled = torch.randn(1, 36, 16), torch.randn(1, 13, 64), torch.randn(1, 64)
    inputs = image, text, pooled, torch.rand(1), torch.rand(36, 3), torch.zeros(13, 3)
    for name, model in ({it: in_fp8(plain, it) for it in RECIPES} | {"float32": plain}).items():
        if model is not plain:
            model.compile_repeated_blocks(fullgraph=True)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
        for _ in range(20):
            losses.append((model(*inputs).sample - image).square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"{name:10} loss {losses[0].item():.3f} to {losses[-1].item():.3f}")


def train_on_text(model: nn.Module, text: torch.Tensor) -> tuple[list[float], float]:
    """Each step's loss, and the loss at the end on the tenth of the text that was held out."""
    steps, batch, length = 400, 16, 64
    rows = text[: len(text) // length * length].view(-1, length)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, rest = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    losses = []
    for step in range(steps):
        tokens = rest[torch.arange(step * batch, (step + 1) * batch) % len(rest)]
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, model(held_out, labels=held_out, use_cache=False).loss.item()


def curves(path: str) -> None:
    from pydoc_data.topics import topics

    from matplotlib import pyplot
    from transformers import LlamaConfig, LlamaForCausalLM

    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    models = {"float32": plain} | {f"FP8 {it}": in_fp8(plain, it) for it in RECIPES}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3.5), layout="constrained")
    for (name, model), style in zip(models.items(), ("-", "--", ":"), strict=True):
        losses, held_out = train_on_text(model, text)
        print(
            f"{name:15} last 50 steps {statistics.mean(losses[-50:]):.4f}, held out {held_out:.4f}"
        )
        means = torch.tensor(losses).view(-1, 5).mean(1)
        axes.plot(range(5, len(losses) + 1, 5), means, style, label=name)
    axes.set(xlabel="step", ylabel="loss, mean of 5 steps (nats a byte)")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    commands = {it.__name__: it for it in (codec, layers, compiled, launches, flux, curves)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    torch.manual_seed(0)
    commands[sys.argv[1]](*sys.argv[2:])
