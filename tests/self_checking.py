"""Runs a program that checks its own claims, and fails unless each of its assertions is reached.

usage: python self_checking.py PROGRAM
"""

import ast
import sys
import types
from pathlib import Path


def run(source, filename, namespace):
    tree, unreached = ast.parse(source, filename), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            unreached.add(node.lineno)
            reach = ast.Call(ast.Name("_reach", ast.Load()), [ast.Constant(node.lineno)], [])
            node.test = ast.BoolOp(ast.Or(), [reach, node.test])
    assert unreached, f"{filename} asserts nothing"
    namespace["_reach"] = unreached.discard
    exec(compile(ast.fix_missing_locations(tree), filename, "exec"), namespace)
    assert not unreached, f"{filename} never reached its assertions on lines {sorted(unreached)}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    # The program sees what `python PROGRAM` would show it.
    sys.argv, sys.path[0] = sys.argv[1:], str(path.parent)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(path)
    run(path.read_text(), str(path), vars(main))
