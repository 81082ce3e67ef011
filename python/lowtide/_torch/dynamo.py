"""Keeps `torch.compile` from tracing lowtide's own code."""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType

from lowtide._compat import C, interrupts


@interrupts.contextmanager
def untraced() -> Iterator[None]:
    """Keeps Dynamo from compiling what is called inside."""
    tracer = C._dynamo.eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        C._dynamo.eval_frame.set_eval_frame(tracer)


def hide(*module_names: str) -> None:
    """Dynamo compiles the frames that run after a graph break. It is to leave these modules' alone,
    but not the users' code that they call."""
    frames = C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    for name in module_names:
        pending = [it for it in vars(sys.modules[name]).values() if _is_from(it, name)]
        while pending:
            item = pending.pop()
            if isinstance(item, type):
                pending += [it for it in vars(item).values() if _is_from(it, name)]
            elif isinstance(item, CodeType):
                frames.set_code_exec_strategy(item, skip)
                pending += [it for it in item.co_consts if isinstance(it, CodeType)]
            elif inspect.isfunction(function := inspect.unwrap(item)):
                pending.append(function.__code__)


def _is_from(item: object, module_name: str) -> bool:
    # Public classes call themselves `lowtide`'s.
    return callable(item) and getattr(item, "__module__", None) in (module_name, "lowtide")
