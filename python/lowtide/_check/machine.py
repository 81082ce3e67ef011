"""The machine under test: its device, the size of model that suits it, and its versions."""

import contextlib
import gc
import importlib.metadata
import os
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest import mock

import torch

import lowtide
from lowtide._check import evidence
from lowtide._torch import devices

# The large models take about 2 GiB, and tens of TFLOP in all.
_LARGE_FREE_BYTES = 6 * 2**30
_LARGE_FLOPS = 2e12
# Whole names where a prefix could also match a secret, since this is pasted in public.
_PREFIXES = ("LOWTIDE_", "PYTORCH_MPS_", "TORCH_CUDNN_", "TORCH_BLAS_", "CUBLAS", "MOCK_CUDA_")
_VARIABLES = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "CUDNN_CONV_WSCAP_DBG",
    "HIP_VISIBLE_DEVICES",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCHDYNAMO_DISABLE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_COMPILE_DISABLE",
)


class Refusal(Exception):
    """The command cannot run as asked."""


@dataclass(frozen=True)
class Target:
    device: torch.device
    # Small models would leave a fast device waiting for the host, and say nothing about time.
    is_large: bool

    @property
    def steps(self) -> int:
        return 4 if self.is_large else 3


def choose_device(name: str | None) -> torch.device:
    """The device that `--device` names, or else the best there is."""
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return devices.require(best if name is None else name).torch_device
    except ValueError as error:
        raise Refusal(error) from None


def survey(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(device, is_large=False)
    try:
        with using(device):
            square = torch.ones(1024, 1024, device=device)
            flops = 2 * len(square) ** 3 / best_seconds(lambda: square @ square, device, rounds=5)
            has_room = devices.require(device).free_bytes() >= _LARGE_FREE_BYTES
    except RuntimeError as error:
        raise Refusal(
            f"PyTorch cannot multiply matrices on {device}: {evidence.in_brief(error)}\n"
            "help: free some memory on it, or choose another with --device"
        ) from None
    return Target(device, is_large=has_room and flops >= _LARGE_FLOPS)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Wall time, up to when the device has finished too."""
    module = torch.get_device_module(device)
    module.synchronize()
    started = time.perf_counter()
    work()
    module.synchronize()
    return time.perf_counter() - started


def best_seconds(work: Callable[[], object], device: torch.device, rounds: int = 3) -> float:
    return min(seconds(work, device) for _ in range(rounds))


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Makes `device` the current one of its type, with nothing left over from earlier work."""
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        # After an illegal access every CUDA call fails, and the next plain run will say so.
        with contextlib.suppress(RuntimeError):
            release(device)
        yield


def release(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextlib.contextmanager
def scratch_folder() -> Iterator[None]:
    """Sends what the compilers write to a folder that is deleted afterwards."""
    # Windows cannot delete a compiled kernel while it is loaded.
    with tempfile.TemporaryDirectory(prefix="lowtide-check-", ignore_cleanup_errors=True) as folder:
        names = ("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_HOME", "PYTORCH_KERNEL_CACHE_PATH")
        variables = dict.fromkeys(names, folder) | {"TRITON_CACHE_DIR": f"{folder}/triton"}
        # A pool of compilers would outlive the folder, and starts more slowly than it saves.
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        with mock.patch.dict(os.environ, variables), mock.patch.object(tempfile, "tempdir", folder):
            yield


def versions(device: torch.device) -> list[tuple[str, str]]:
    """What a bug report needs. Whatever cannot be found out is left out."""
    counted = devices.require(device)

    def counting() -> str:
        counted.meter()
        return counted.counting

    sources: dict[str, Callable[[], object]] = {
        "lowtide": lambda: lowtide.__version__,
        "PyTorch": lambda: torch.__version__,
        "Python": platform.python_version,
        "OS": platform.platform,
        "device": lambda: f"{device}, {_name_of(device)}",
    }
    if device.type == "cuda":
        sources |= {
            "CUDA": lambda: torch.version.cuda,
            "ROCm": lambda: torch.version.hip,
            "cuDNN": lambda: torch.backends.cudnn.version() if has_cudnn(device) else "not in use",
            "driver": _nvidia_driver,
            "Triton": lambda: importlib.metadata.version("triton"),
            "allocator": torch.cuda.get_allocator_backend,
        }
    sources["free memory"] = lambda: f"{counted.free_bytes() / 2**30:.1f} GiB"
    sources["lowtide's meter"] = counting
    found = []
    for name, source in sources.items():
        with contextlib.suppress(Exception):
            if value := source():
                found.append((name, str(value)))
    settings = os.environ.items()
    return found + sorted(
        it for it in settings if it[0] in _VARIABLES or it[0].startswith(_PREFIXES)
    )


def has_cudnn(device: torch.device) -> bool:
    cudnn = torch.backends.cudnn
    return device.type == "cuda" and bool(cudnn.enabled and cudnn.is_available())


def _name_of(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        size = f"{card.total_memory / 2**30:.1f} GiB"
        return f"{card.name}, compute capability {card.major}.{card.minor}, {size}"
    if device.type == "mps":
        return torch.backends.mps.get_name()
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()}, {instructions}, {torch.get_num_threads()} threads"


def _nvidia_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    return done.stdout.partition("\n")[0].strip()
