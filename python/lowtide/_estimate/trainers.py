"""Makes Accelerate and Hugging Face's Trainer take the meta device for a GPU."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator
from typing import Any

import torch

from lowtide._compat import interrupts, patches, table
from lowtide._estimate.kernels import current

_FEATURES = {it.patches[0].target.partition(":")[0]: it for it in table.ESTIMATE_TRAINERS}


class _Patcher:
    """Patches each module as it is imported, since importing them all would take seconds."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def patch(self, name: str) -> None:
        # Without a patch, the library raises its own error about the missing GPU.
        if _FEATURES[name].first_missing() is None:
            self._undo.enter_context(patches.installed(_FEATURES[name]))
        if name == "accelerate.state":
            self._undo.enter_context(_fresh_state(sys.modules[name]))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = name in _FEATURES and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None

        def load_and_patch(module: Any) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self.patch(name)

        spec.loader.exec_module = load_and_patch
        return spec


@interrupts.contextmanager
def pretending() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        patcher = _Patcher(undo)
        for name in _FEATURES.keys() & sys.modules.keys():
            patcher.patch(name)
        undo.callback(sys.meta_path.remove, patcher)
        sys.meta_path.insert(0, patcher)
        yield


@interrupts.contextmanager
def _fresh_state(module: Any) -> Iterator[None]:
    """Accelerate keeps its device for the whole process, and a real run may precede or follow."""
    kinds = (module.PartialState, module.AcceleratorState, module.GradientState)
    states = [(it._shared_state, dict(it._shared_state)) for it in kinds]
    try:
        for state, _ in states:
            state.clear()
        yield
    finally:
        for state, before in states:
            state.clear()
            state.update(before)


def on_meta(real: property) -> property:
    """Wraps a property that gives the device to train on."""

    def device(owner: Any) -> Any:
        found = real.__get__(owner)
        return found if current() is None else torch.device("meta")

    return property(device)


def one_gpu(real: property) -> property:
    def count(owner: Any) -> Any:
        return real.__get__(owner) if current() is None else 1

    return property(count)
