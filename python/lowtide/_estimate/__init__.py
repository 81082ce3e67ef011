"""`estimate`: will it fit on a GPU that is not here?"""

import html
from collections.abc import Callable
from typing import Any

import torch

from lowtide import _native
from lowtide._engine.budget import Size, _as_text
from lowtide._estimate import emulation
from lowtide._profile import Measurement


class Estimate(Measurement):
    """What `estimate` predicts. It has all that a profile has, and:

    Attributes:
        fits: Whether the CUDA allocator could serve every request within the capacity. It is
            `None` where that is not known, and the printed answer says why.
        smallest_capacity: The least capacity at which it could.
        floor_bytes: About the lowest `Budget` under which the same steps could run.
        host_bytes: About what the steps' own `Budget` would keep in host memory, to fit.
        slowdown: The extra time that it would take, as a share of the plain step's.
    """

    def __init__(self, found: dict[str, Any]) -> None:
        self.fits: bool | None = found["fits"]
        self.smallest_capacity: int = found["smallest_capacity"]
        self.floor_bytes: int = found["floor_bytes"]
        self.host_bytes: int = found["host_bytes"]
        self.slowdown: float = found["slowdown"]
        self._answer: str = found["text"]
        self._found: _native.profile.Recording = found["recording"]

    def _recording(self) -> _native.profile.Recording:
        return self._found

    def __repr__(self) -> str:
        return f"{self._answer}\n\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self._answer)}</pre>{super()._repr_html_()}"


def estimate(
    fn: Callable[[torch.device], object], *, capacity: Size, gpu: str = "sm80"
) -> Estimate:
    """Predicts the memory of training on a GPU, with no GPU and no memory.

    Args:
        fn: Called once with a device. It builds a model there, as in ``with device:``, and runs
            two steps or more. Its tensors have no data, and any value that it reads is 0.
        capacity: What PyTorch's allocator may use, in bytes or as text such as ``"4GiB"``.
        gpu: The generation to emulate, such as ``"sm75"``, ``"sm80"`` or ``"sm90"``.
    """
    if not callable(fn) or isinstance(fn, torch.nn.Module):
        raise TypeError(
            f"estimate takes a function of a device, not {type(fn).__name__}\n"
            "help: write `def train(device):`, build the model in it, and run two steps"
        )
    result = Estimate(emulation.run(fn, _as_text("capacity", capacity), str(gpu)))
    if not result.peak_active and result.fits is not None:
        raise ValueError(
            "the function made no tensor on the device that it was given\n"
            "help: build the model and its inputs inside `with device:`"
        )
    return result
