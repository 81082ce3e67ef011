"""The cases of `lowtide check`, in the order in which they run."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import lowtide
from lowtide._check import comparison, evidence, machine, models, probes, training
from lowtide._check.comparison import Trial, forced
from lowtide._check.evidence import Skip, Trained
from lowtide._check.machine import Target
from lowtide._check.models import Shape
from lowtide._check.training import Job
from lowtide._torch import devices, fp8_kernels

Case = Callable[[Target], evidence.Evidence]


def _need_cuda(target: Target, what: str) -> None:
    if target.device.type != "cuda":
        raise Skip(f"{target.device.type} has no {what}")


def _need_cudnn(target: Target) -> None:
    _need_cuda(target, "cuDNN")
    if not machine.has_cudnn(target.device):
        raise Skip("cuDNN is missing or switched off")


def _mlps(target: Target, depth: int, after: Callable[[], nn.Module] = nn.Identity) -> nn.Module:
    rows, width = (16384, 256) if target.is_large else (8192, 32)
    return models.on_rows(
        rows, width, (models.mlp(width, 4 * width, after()) for _ in range(depth))
    )


def meter(target: Target) -> Trained:
    if target.device.type == "mps":
        raise Skip("PyTorch keeps no peak for MPS")
    device = devices.require(target.device)
    device.meter()
    if device.counting != "exact":
        raise Skip("lowtide has no allocator hook here, so its peak is an estimate")
    return Trial(Job(target, lambda: _mlps(target, 8)), compares_meters=True).run()


def attention(backend: SDPBackend, target: Target) -> Trained:
    if backend != SDPBackend.MATH:
        # MPS ignores the choice of backend, and the CPU's flash kernel has no dropout.
        _need_cuda(target, "such kernel with dropout")
    if backend == SDPBackend.CUDNN_ATTENTION:
        _need_cudnn(target)
    # Beyond one block of keys, the backward kernels add atomically.
    shape = Shape(4, 256, 1024, 4, vocabulary=256, batch=8, length=512)
    if not target.is_large:
        shape = Shape(2, 64, 64, 1, vocabulary=256, batch=2, length=64)
    with sdpa_kernel(backend):
        return Trial(Job(target, lambda: models.Bert(shape), autocast=True), forced).run()


def _transformer(target: Target, model: Callable[[Shape], nn.Module]) -> Trained:
    shape = Shape(8, 512, 2048, 8, vocabulary=2048, batch=8, length=512)
    if not target.is_large:
        shape = Shape(8, 32, 128, 1, vocabulary=64, batch=128, length=32)
    is_cuda = target.device.type == "cuda"
    autocast = target.is_large and is_cuda and torch.cuda.is_bf16_supported(False)
    return Trial(Job(target, lambda: model(shape), autocast)).run()


def _resnet(target: Target, more_images: int = 0) -> Job:
    width, batch, side = (64, 16, 224) if target.is_large else (8, 2, 448)
    return Job(target, lambda: models.ResNet50(width, batch + more_images, side))


def resnet_benchmark(target: Target) -> evidence.Evidence:
    _need_cudnn(target)
    # cuDNN searches once for each shape, and the first to meet these shapes must be a budget.
    job, similar = _resnet(target, more_images=1), _resnet(target)
    with evidence.plain_pytorch():
        peaks = training.plain(similar).peak_bytes, training.checkpointed(similar).peak_bytes
        model = job.build()
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        with comparison.limited(target.device, *peaks) as (budget, _):
            training.train(job, model, training.Run(), 1, budget, digests=False)
        del model
        return Trial(job, unbudgeted=_on_this_thread, first_step_searches=True).run()
    finally:
        torch.backends.cudnn.benchmark = before


@contextlib.contextmanager
def _on_this_thread() -> Iterator[None]:
    """cuDNN caches its choices for each thread, and a budget runs this backward on the caller's."""
    with evidence.plain_pytorch(), torch.autograd.set_multithreading_enabled(False):
        yield


def unet(target: Target) -> Trained:
    sizes = (32, 16, 128) if target.is_large else (8, 4, 160)
    return Trial(Job(target, lambda: models.unet(*sizes))).run()


def streams(target: Target) -> Trained:
    _need_cuda(target, "CUDA streams")
    rows, width = (16384, 256) if target.is_large else (8192, 32)
    with evidence.plain_pytorch():
        # One for all runs, because cuBLAS may keep a workspace for each stream.
        stream = torch.cuda.Stream()

    def tower() -> nn.Module:
        blocks = models.Stack(models.mlp(width, 4 * width) for _ in range(5))
        return nn.Sequential(nn.Linear(width, width), blocks)

    def model() -> nn.Module:
        return models.Regression((rows, width), models.TwoStreams(stream, tower))

    return Trial(Job(target, model)).run()


def lstm(target: Target) -> Trained:
    length, batch, width = (64, 64, 256) if target.is_large else (8, 16, 32)

    def model() -> nn.Module:
        blocks = models.Stack([models.Recurrent(width), models.mlp(width, 4 * width)])
        return models.Regression((length, batch, width), blocks)

    return Trial(Job(target, model), forced).run()


def triton(target: Target) -> Trained:
    _need_cuda(target, "Triton backend")
    with evidence.plain_pytorch():
        softsign = importlib.import_module("lowtide._check.softsign").Softsign
    return Trial(Job(target, lambda: _mlps(target, 10, softsign))).run()


def compiled(target: Target) -> Trained:
    def model() -> nn.Module:
        network = _mlps(target, 10)
        for block in network.modules():
            if isinstance(block, models.Residual):
                block.compile(fullgraph=True)
        return network

    return Trial(Job(target, model)).run()


def tiling(vocabulary: int, target: Target) -> Trained:
    # An odd width gives each row another alignment, and a GPU splits the widest rows over blocks.
    sizes = (2**27 // vocabulary, 256, vocabulary) if target.is_large else (256, 16, 4099)
    if not target.is_large and vocabulary > 2**17:
        raise Skip("the small models have no rows that are split over blocks")
    return Trial(Job(target, lambda: models.Head(*sizes), autocast=True), _tiled).run()


@contextlib.contextmanager
def _tiled(
    device: torch.device, plain: int, checkpoint: int | None
) -> Iterator[tuple[lowtide.Budget, int | None]]:
    with forced(device, plain, checkpoint) as (budget, limit):
        yield budget, limit
    if budget.last is not None and not budget.last.tiled_bytes:
        raise Skip("lowtide tiles nothing here by default")


def offload(target: Target) -> Trained:
    _need_cuda(target, "host memory apart from its own")
    return Trial(Job(target, lambda: _mlps(target, 8), autocast=True), _offloaded).run()


@contextlib.contextmanager
def _offloaded(
    device: torch.device, plain: int, checkpoint: int | None
) -> Iterator[tuple[lowtide.Budget, int | None]]:
    """Weights, gradients, state and activations all leave, and the optimizer finds them there."""
    with comparison.forcing_replay(False):
        yield (budget := lowtide.Budget("min", host="4GiB", device=device)), None
    if budget.last is not None and not budget.last.host_bytes:
        raise Skip("lowtide cannot offload here")


def fp8(recipe: str, target: Target) -> Trained:
    # No size is a multiple of 16, which is what the scaled matmul asks for.
    rows, width, hidden = (4099, 1001, 4003) if target.is_large else (67, 72, 131)

    def network() -> nn.Module:
        return models.on_rows(rows, width, (models.mlp(width, hidden) for _ in range(2)))

    def converted() -> nn.Module:
        lowtide.fp8.convert(model := network(), recipe=recipe)
        return model

    baseline, job = Job(target, network, autocast=True), Job(target, converted, autocast=True)
    with evidence.plain_pytorch():
        _multiply_in_fp8(target.device, recipe)
        steps, expected = training.plain(baseline).steps, baseline.gradients()
    error = training.relative_error(job.gradients(), expected)
    trained = Trial(job, forced, unbudgeted=_never_skipped).run()
    return dataclasses.replace(trained, bfloat16=evidence.Unconverted(steps, error))


@contextlib.contextmanager
def _never_skipped() -> Iterator[None]:
    """An FP8 model is lowtide's work, also with no budget."""
    try:
        yield
    except Skip as skip:
        raise RuntimeError(str(skip)) from None


def _multiply_in_fp8(device: torch.device, recipe: str) -> None:
    """Calls, on plain shapes, the product of PyTorch's that FP8 layers use on this device."""
    engine = fp8_kernels.engine_of(device).name
    if engine not in ("scaled", "half"):
        return
    codes = torch.ones(64, 64, device=device).to(torch.float8_e4m3fn)
    if engine == "half":
        torch.mm(codes.half(), codes.half(), out_dtype=torch.float32)
        return
    by_rows = recipe == "rowwise"
    scaling = F.ScalingType.RowWise if by_rows else F.ScalingType.TensorWise
    scales = torch.ones(64 if by_rows else 1, 1, device=device)
    F.scaled_mm(codes, codes.t(), scales, scaling, scales.view(1, -1), scaling)


def auto(target: Target) -> Trained:
    _need_cuda(target, "memory fraction to set and read back")

    def model() -> nn.Module:
        # Tensors of 10 MiB and up get segments of their own, so the cap is not lost to rounding.
        rows, width = (32768 if target.is_large else 10240), 256
        blocks = models.Stack(models.Gate(width) for _ in range(8))
        return models.Regression((rows, width), blocks)

    return Trial(Job(target, model), _capped).run()


@contextlib.contextmanager
def _capped(
    device: torch.device, plain: int, checkpoint: int | None
) -> Iterator[tuple[lowtide.Budget, int | None]]:
    """Leaves the process too little for the plain step, and lets `"auto"` find out how much."""
    with evidence.plain_pytorch():
        machine.release(device)
        before = torch.cuda.get_per_process_memory_fraction(device)
        total, used = torch.cuda.mem_get_info(device)[1], torch.cuda.memory_allocated(device)
        cap = torch.cuda.memory_reserved(device) + plain * 4 // 5
        torch.cuda.set_per_process_memory_fraction(min(cap / total, before), device)
    try:
        with comparison.forcing_replay(False):
            yield lowtide.Budget("auto", device=device), cap - used
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


CASES: dict[str, Case] = {
    "meter": meter,
    "checksum": probes.checksums,
    "attention-flash": functools.partial(attention, SDPBackend.FLASH_ATTENTION),
    "attention-efficient": functools.partial(attention, SDPBackend.EFFICIENT_ATTENTION),
    "attention-cudnn": functools.partial(attention, SDPBackend.CUDNN_ATTENTION),
    "attention-math": functools.partial(attention, SDPBackend.MATH),
    "bert": functools.partial(_transformer, model=models.Bert),
    "llama": functools.partial(_transformer, model=models.Llama),
    "resnet-default": lambda target: Trial(_resnet(target)).run(),
    "resnet-benchmark": resnet_benchmark,
    "unet": unet,
    "streams": streams,
    "lstm": lstm,
    "triton": triton,
    "compile": compiled,
    "tiling-gpt2": functools.partial(tiling, 50_257),
    "tiling-qwen": functools.partial(tiling, 151_936),
    "offload": offload,
    "fp8-tensorwise": functools.partial(fp8, "tensorwise"),
    "fp8-rowwise": functools.partial(fp8, "rowwise"),
    "auto": auto,
    "transfers": probes.transfers,
    "audit": probes.audit,
}


def choose(only: list[str]) -> dict[str, Case]:
    """The cases that have one of these names, or begin with one and a hyphen. By default, all."""

    def matches(name: str, word: str) -> bool:
        return word in (name, name.partition("-")[0])

    for word in only:
        if not any(matches(name, word) for name in CASES):
            raise machine.Refusal(
                f"--only: there is no case called {word!r}\nhelp: choose from {', '.join(CASES)}"
            )
    return {
        name: case
        for name, case in CASES.items()
        if not only or any(matches(name, word) for word in only)
    }
