"""Tells an audit when `torch.utils.checkpoint` runs its function, and what each run saves."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils import _python_dispatch

from lowtide import _native
from lowtide._audit import tools

torch_checkpoint: Any = torch.utils.checkpoint
_HEADING = "lowtide audit found the cause:"


class Followed:
    """One call of `checkpoint`. Enter it for each run of the function."""

    def __init__(self, auditor: Any, is_reentrant: bool) -> None:
        self.auditor, self.region = auditor, _native.audit.Region(auditor, is_reentrant)
        # For each open run, whether it is recorded. A backward inside the first run opens another.
        self._runs: list[bool] = []
        self._is_selective = False
        if _caller_withholds_cache():
            self.region.lacks_cache()

    def __enter__(self) -> None:
        self._runs.append(_follower() is self.auditor and self.region.begin())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        has_failed = kind not in (None, torch_checkpoint._StopRecomputationError)
        if self._runs.pop():
            self.region.end(str(error) if has_failed else None, self._is_selective)

    def deliver(self, tensor: Any) -> int | None:
        """Records a tensor that the run saves or returns, and gives its number among those."""
        mode = _python_dispatch._get_current_dispatch_mode()
        self._is_selective |= isinstance(mode, torch_checkpoint._CachingTorchDispatchMode)
        is_recorded = self._runs[-1:] == [True] and isinstance(tensor, torch.Tensor)
        return self.region.deliver(tensor) if is_recorded else None

    def explain(self, error: Exception) -> None:
        if _HEADING not in str(error) and (text := self.region.explain(str(error))):
            if isinstance(error, RuntimeError) and len(error.args) == 1:
                error.args = (f"{str(error).rstrip()}\n\n{_HEADING}\n{text}",)
            else:
                error.add_note(f"{_HEADING}\n{text}")


def _follower() -> Any:
    auditor = tools.active()
    return auditor if auditor is not None and auditor.follows_regions else None


def _caller_withholds_cache() -> bool:
    """Layers of transformers drop the key-value cache when they are checkpointed."""
    frame, layer = inspect.currentframe(), None
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if layer is None and name == "transformers.modeling_layers":
            layer = frame.f_locals
        elif layer is not None and name.startswith("transformers.models."):
            passed = [*layer.get("args", ()), *layer.get("kwargs", {}).values()]
            caches = [it for it in frame.f_locals.values() if hasattr(type(it), "get_seq_length")]
            return any(it.get_seq_length() > 0 for it in caches if id(it) not in map(id, passed))
        elif layer is None and not name.startswith(("torch.", "lowtide.")):
            break
        frame = frame.f_back
    return False


def following_first_run(init: Callable[..., None]) -> Callable[..., None]:
    return _extended(init, _follow_first_run)


def following_replay(init: Callable[..., None]) -> Callable[..., None]:
    return _extended(init, _follow_replay)


def _extended(init: Callable[..., None], extension: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, frame: Any, *args: Any) -> None:
        init(self, frame, *args)
        extension(self, frame)

    return __init__


class _FirstRun(torch_checkpoint._checkpoint_hook):  # type: ignore[misc]
    """The hooks of a non-reentrant checkpoint are on for exactly its first run."""

    followed: Followed

    def __enter__(self) -> None:
        self.followed.__enter__()
        super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.followed.__exit__(None, None, None)


def _follow_first_run(hooks: Any, frame: Any) -> None:
    if (auditor := _follower()) is None:
        return
    followed = frame.lowtide_followed = Followed(auditor, is_reentrant=False)
    recompute, pack, unpack = frame.recompute_fn, hooks.pack_hook, hooks.unpack_hook

    def recompute_fn(*args: Any) -> None:
        with followed:
            recompute(*args)

    # PyTorch knows its own hooks by their attributes.
    @functools.wraps(pack)
    def pack_hook(tensor: torch.Tensor) -> Any:
        return followed.deliver(tensor), pack(tensor)

    def unpack_hook(packed: Any) -> Any:
        number, holder = packed
        try:
            tensor = unpack(holder)
        except Exception as error:
            followed.explain(error)
            raise
        if number is not None:
            followed.region.unpacked(number, tensor)
        return tensor

    frame.recompute_fn, hooks.pack_hook, hooks.unpack_hook = recompute_fn, pack_hook, unpack_hook
    hooks.__class__, hooks.followed = _FirstRun, followed


def _follow_replay(hooks: Any, frame: Callable[[], Any]) -> None:
    followed: Any = getattr(frame(), "lowtide_followed", None)
    pack = hooks.pack_hook

    @functools.wraps(pack)
    def pack_hook(tensor: torch.Tensor) -> Any:
        followed.deliver(tensor)
        return pack(tensor)

    hooks.pack_hook = pack_hook if followed else pack


def reentrant_forward(forward: Any, tracks: bool, ctx: Any, function: Any, *args: Any) -> Any:
    """Stands in for `CheckpointFunction.forward`. `tracks`: gradients are on for the caller."""
    if not tracks or (auditor := _follower()) is None:
        return forward(ctx, function, *args)
    followed = ctx.lowtide_followed = Followed(auditor, is_reentrant=True)

    def run_function(*inputs: Any) -> Any:
        with followed:
            outputs = function(*inputs)
            for output in outputs if isinstance(outputs, (tuple, list)) else [outputs]:
                followed.deliver(output)
        return outputs

    outputs = forward(ctx, run_function, *args)
    if not any(ctx.needs_input_grad):
        followed.region.never_replays()
    return outputs


def explaining(backward: Any) -> Any:
    def explained_backward(ctx: Any, *gradients: Any) -> Any:
        if (followed := getattr(ctx, "lowtide_followed", None)) is None:
            return backward(ctx, *gradients)
        try:
            return backward(ctx, *gradients)
        except Exception as error:
            followed.explain(error)
            raise
        finally:
            followed.region.finish()

    return explained_backward
