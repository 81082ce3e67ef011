"""PyTorch's switches that change an op's bits. A replay runs under those of the first run."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowtide._torch import C

# A getter, a setter, and whether it matters to every op. Those that do come first in a list.
Setting = tuple[Callable[[], Any], Callable[[Any], object], bool]

_CPU_SWITCHES = ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled")
_CUDA_SWITCHES = (
    "blas_preferred_backend",
    "cublas_allow_fp16_accumulation",
    "cublaslt_prefer_grouped_gemm",
    "cudnn_benchmark",
    "cudnn_depthwise_kernel",
    "cudnn_deterministic",
    "cudnn_enabled",
    "linalg_preferred_backend",
    "miopen_immediate",
    "sm_carveout_experimental",
)
# Each is a pair: whether to allow it, and whether to allow it with a split reduction.
_CUDA_REDUCTIONS = (
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_reduced_precision_reduction",
)


def _set_deterministic(on: bool) -> None:
    C._set_deterministic_algorithms(on, warn_only=C._get_deterministic_algorithms_warn_only())


def _switches(names: tuple[str, ...]) -> list[Setting]:
    """Releases differ in which of them they have."""
    present = [name for name in names if hasattr(C, f"_get_{name}")]
    return [(getattr(C, f"_get_{it}"), getattr(C, f"_set_{it}"), False) for it in present]


def _precisions(backend: str) -> list[Setting]:
    get, set_ = C._get_fp32_precision_getter, C._set_fp32_precision_setter
    return [
        (functools.partial(get, backend, op), functools.partial(set_, backend, op), False)
        for op in ("matmul", "conv")
    ]


def _set_pair(set_both: Callable[..., object], pair: tuple[bool, bool]) -> None:
    set_both(*pair)


def _autocast(kind: str) -> list[Setting]:
    """Autocast reaches the ops inside an op that has no autocast kernel of its own."""
    pairs = (
        (torch.is_autocast_enabled, torch.set_autocast_enabled),
        (torch.get_autocast_dtype, torch.set_autocast_dtype),
    )
    return [
        (functools.partial(get, kind), functools.partial(set_, kind), False) for get, set_ in pairs
    ]


def of_any_device(kind: str) -> list[Setting]:
    return [
        (torch.is_grad_enabled, C._set_grad_enabled, True),
        (torch.get_default_dtype, torch.set_default_dtype, True),
        (torch.get_num_threads, torch.set_num_threads, True),
        (C._get_deterministic_algorithms, _set_deterministic, False),
        *_autocast(kind),
    ]


def of_cpu() -> list[Setting]:
    return [*of_any_device("cpu"), *_switches(_CPU_SWITCHES), *_precisions("mkldnn")]


def of_cuda() -> list[Setting]:
    settings = [*of_any_device("cuda"), *_switches(_CUDA_SWITCHES), *_precisions("cuda")]
    for get, set_both, _ in _switches(_CUDA_REDUCTIONS):
        settings.append((get, functools.partial(_set_pair, set_both), False))
    settings.append((C._cuda_tunableop_is_enabled, C._cuda_tunableop_enable, False))
    if torch.version.hip:
        settings += _switches(("rocm_fa_preferred_backend",))
    return settings
