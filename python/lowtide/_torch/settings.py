"""PyTorch's switches that change an op's bits. A replay runs under those of the first run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from lowtide import _native
from lowtide._compat import C, interrupts, may_hook


@dataclasses.dataclass
class Setting:
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # A much quicker way to tell whether it has changed.
    direct: _native.Getter | None = None
    # It matters to every op. Those that do come first in a list.
    always_matters: bool = False
    # Gives what `set` needs to put the setting back, if `get` does not.
    save: Callable[[], Any] | None = None
    is_default_dtype: bool = False
    # Changing it changes it for every thread.
    is_shared: bool = True
    # If it is shared: its value when the last step began, unless no other thread existed then.
    usual: list[Any] = dataclasses.field(default_factory=list)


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


@interrupts.uninterrupted
def _set_deterministic(on: bool) -> None:
    C._set_deterministic_algorithms(on, warn_only=C._get_deterministic_algorithms_warn_only())


def _direct(name: str, *qualifiers: str) -> _native.Getter | None:
    return _native.Getter.of(name, *qualifiers) if may_hook() else None


def _switches(names: tuple[str, ...]) -> list[Setting]:
    """Releases differ in which of them they have."""
    present = [name for name in names if hasattr(C, f"_get_{name}")]
    return [
        Setting(getattr(C, f"_get_{it}"), getattr(C, f"_set_{it}"), _direct(it)) for it in present
    ]


def _precisions(backend: str, *ops: str) -> list[Setting]:
    """Parents come first, so that a precision that was inherited is inherited again."""
    places = [("generic", "all"), *((backend, op) for op in ("all", "matmul", "conv", *ops))]
    return [
        Setting(
            functools.partial(C._get_fp32_precision_getter, *place),
            functools.partial(C._set_fp32_precision_setter, *place),
            _direct("fp32_precision", *place),
            save=functools.partial(_own_precision, *place),
        )
        for place in places
    ]


@interrupts.uninterrupted
def _own_precision(backend: str, op: str) -> Any:
    """The getter gives what is inherited, and setting that would end the inheritance."""
    get, set_ = C._get_fp32_precision_getter, C._set_fp32_precision_setter
    precision = get(backend, op)
    if backend == "generic" or precision == "none":
        return precision
    parent = ("generic", "all") if op == "all" else (backend, "all")
    parents_own = _own_precision(*parent)
    set_(*parent, "tf32" if precision == "ieee" else "ieee")
    is_inherited = get(backend, op) != precision
    set_(*parent, parents_own)
    return "none" if is_inherited else precision


@interrupts.uninterrupted
def _set_pair(set_both: Callable[..., object], pair: tuple[bool, bool]) -> None:
    set_both(*pair)


def _autocast(kind: str) -> list[Setting]:
    """Autocast reaches the ops inside an op that has no autocast kernel of its own."""
    rows = (
        (torch.is_autocast_enabled, torch.set_autocast_enabled, "autocast_enabled"),
        (torch.get_autocast_dtype, torch.set_autocast_dtype, "autocast_dtype"),
    )
    return [
        Setting(
            functools.partial(get, kind),
            functools.partial(set_, kind),
            _direct(name, kind),
            is_shared=False,
        )
        for get, set_, name in rows
    ]


def of_any_device(kind: str) -> list[Setting]:
    grad, dtype = _direct("grad_enabled"), _direct("default_dtype")
    deterministic = _direct("deterministic_algorithms")
    return [
        Setting(torch.is_grad_enabled, C._set_grad_enabled, grad, True, is_shared=False),
        Setting(torch.get_default_dtype, C._set_default_dtype, dtype, True, is_default_dtype=True),
        Setting(torch.get_num_threads, torch.set_num_threads, None, True, is_shared=False),
        Setting(C._get_deterministic_algorithms, _set_deterministic, deterministic),
        *_autocast(kind),
    ]


def of_cpu() -> list[Setting]:
    flushing = Setting(
        _native.flushes_denormals, torch.set_flush_denormal, None, True, is_shared=False
    )
    return [flushing, *of_any_device("cpu"), *_switches(_CPU_SWITCHES), *_precisions("mkldnn")]


def of_cuda() -> list[Setting]:
    settings = [*of_any_device("cuda"), *_switches(_CUDA_SWITCHES), *_precisions("cuda", "rnn")]
    for switch in _switches(_CUDA_REDUCTIONS):
        settings.append(dataclasses.replace(switch, set=functools.partial(_set_pair, switch.set)))
    settings.append(Setting(C._cuda_tunableop_is_enabled, C._cuda_tunableop_enable))
    if torch.version.hip:
        settings += _switches(("rocm_fa_preferred_backend",))
    return settings
