"""Tells the Rust side what a piece of Python code names, so that it can watch a custom call."""

import dis
import functools
import gc
import os
import sys
import types
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Names:
    """What a function and the functions inside it name, on any of their branches."""

    globals: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    free: tuple[str, ...] = ()
    imports: set[str] = field(default_factory=set)
    # It assigns to a variable of the function around it.
    rebinds_free: bool = False


_known: weakref.WeakKeyDictionary[types.CodeType, Names] = weakref.WeakKeyDictionary()


def _nested(code: types.CodeType) -> list[types.CodeType]:
    inner = [it for it in code.co_consts if isinstance(it, types.CodeType)]
    return [*inner, *(deeper for it in inner for deeper in _nested(it))]


def _read(code: types.CodeType) -> Names:
    names = Names(free=code.co_freevars)
    for part in (code, *_nested(code)):
        # Any text may be the name in a `getattr`.
        names.attributes.update(it for it in part.co_consts if isinstance(it, str))
        for instruction in dis.get_instructions(part):
            kind, name = instruction.opname, instruction.argval
            if kind.endswith(("_GLOBAL", "_NAME")) and kind != "IMPORT_NAME":
                names.globals.add(name)
            elif kind.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")) and isinstance(name, str):
                names.attributes.add(name)
            elif kind == "IMPORT_NAME":
                names.imports.add(name)
            elif kind in ("STORE_DEREF", "DELETE_DEREF"):
                names.rebinds_free |= name in code.co_freevars
    return names


def names_of(code: types.CodeType, scope: dict[str, object]) -> types.SimpleNamespace:
    if (names := _known.get(code)) is None:
        names = _known[code] = _read(code)
    # A relative import starts from one of the packages around the module.
    parts = str(scope.get("__package__") or "").split(".")
    starts = ["", *(".".join(parts[: end + 1]) for end in range(len(parts)))]
    return types.SimpleNamespace(
        globals=list(names.globals),
        attributes=list(names.attributes),
        free=names.free,
        imports=[f"{start}.{it}".strip(".") for it in names.imports for start in starts],
        nested=_nested(code),
        rebinds_free=names.rebinds_free,
    )


def cached_results(function: Any) -> tuple[list[object], int, bool]:
    """For a `functools.cache`: what it holds but tensors, its calls, and whether it holds those."""
    parts = [it for it in gc.get_referents(function) if it is not vars(function)]
    parts += [value for it in parts if type(it) is dict for value in it.values()]
    # A cache with a size holds its results directly, and its own links in the dictionary.
    parts = [it for it in parts if type(it) is not dict and type(it).__module__ != "functools"]
    others = [it for it in parts if not issubclass(type(it), torch.Tensor)]
    return others, sum(function.cache_info()[:2]), len(others) < len(parts)


def kernel_names(kernel: Any) -> list[str]:
    """The names that a Triton kernel uses, with those of the kernels that it calls."""
    names, pending, seen = list[str](), [kernel], set[int]()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            names += item.__code__.co_names
            used = [item.__globals__.get(it) for it in item.__code__.co_names]
            modules = [vars(it) for it in used if isinstance(it, types.ModuleType)]
            used += [module.get(it) for module in modules for it in item.__code__.co_names]
            pending += [it for it in used if type(it).__module__.startswith("triton.runtime")]
        elif type(item).__module__.startswith("triton."):
            # Autotuners and heuristics wrap a kernel as it wraps its function.
            pending.append(vars(item).get("fn") if hasattr(item, "__dict__") else None)
    return names


def _pause_collector() -> bool:
    """Returns whether it was on. If not, another thread may be about to turn it on again."""
    if was_on := gc.isenabled():
        gc.disable()
    return was_on


def _after_launch() -> None:
    """Triton's interpreter leaves a launch's tensors in a cycle, where no plan can free them."""
    if "triton.runtime.interpreter" in sys.modules and "TRITON_INTERPRET" in os.environ:
        gc.collect(1)


def _do_nothing() -> None:
    """Shows whether the profile hook is being called."""


class Interpreter:
    """Mirrored by `Interpreter` in the `lowtide-py` crate."""

    def __init__(self) -> None:
        self.get_profile, self.set_profile = sys.getprofile, sys.setprofile
        self.do_nothing, self.after_launch = _do_nothing, _after_launch
        self.pause_collector, self.resume_collector = _pause_collector, gc.enable
        self.names_of, self.cached_results = names_of, cached_results
        self.kernel_names, self.partial_type = kernel_names, functools.partial
        self.cache_type = type(functools.cache(_do_nothing))
        self.modules, self.standard_modules = sys.modules, sys.stdlib_module_names
        self.function_type, self.namespace_type = types.FunctionType, types.SimpleNamespace
        self.wrapper_types = [types.MethodType, staticmethod, classmethod, property]
        self.wrapper_types += [functools.partial]
        # That of any instance with no slots, and no base that is written in C.
        self.instance_size = Interpreter.__basicsize__
