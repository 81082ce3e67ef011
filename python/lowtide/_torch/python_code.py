"""Tells the Rust side what a piece of Python code names, so that it can watch a custom call."""

import dis
import functools
import sys
import types
import weakref
from dataclasses import dataclass, field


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


def _do_nothing() -> None:
    """Shows whether the profile hook is being called."""


class Interpreter:
    """Mirrored by `Interpreter` in the `lowtide-py` crate."""

    def __init__(self) -> None:
        self.get_profile, self.set_profile = sys.getprofile, sys.setprofile
        self.do_nothing = _do_nothing
        self.names_of = names_of
        self.modules, self.standard_modules = sys.modules, sys.stdlib_module_names
        self.function_type, self.namespace_type = types.FunctionType, types.SimpleNamespace
        self.wrapper_types = [types.MethodType, staticmethod, classmethod, property]
        self.wrapper_types += [functools.partial]
        # That of any instance with no slots, and no base that is written in C.
        self.instance_size = Interpreter.__basicsize__
