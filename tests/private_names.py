"""Finds the private PyTorch names that lowtide's source uses."""

import ast
from pathlib import Path

import lowtide


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def used_in(path):
    """Dotted names from `torch`, each cut after its last private part."""
    tree = ast.parse(path.read_text())
    roots = {"torch": "torch", "C": "torch._C"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torch":
            roots |= {it.asname or it.name: f"{node.module}.{it.name}" for it in node.names}
    inner = {id(it.value) for it in ast.walk(tree) if isinstance(it, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Name) and id(node) not in inner:
            root, *parts = ast.unparse(node).split(".")
            parts = [it for it in parts if not it.endswith("__")]
            if root in roots and all(map(str.isidentifier, parts)):
                name = ".".join([roots[root], *parts])
                if is_private(name):
                    yield name


def used():
    package = Path(lowtide.__file__).parent
    return {
        (name, path.relative_to(package))
        for path in package.rglob("*.py")
        for name in used_in(path)
    }
