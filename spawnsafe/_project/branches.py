"""Finds the globals that functions read outside the branches which the script's own flags rule out."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Container, Iterator
from typing import Any

from spawnsafe._project.modules import ATOMS

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# With plain values in its names, a test that is made of these runs no code of the program's.
_PLAIN = (ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple)


def only_in_dead_branches(tree: ast.Module, functions: Container[str], constants: dict[str, Any]) -> set[str]:
    """Return the names that the named functions read, but only as in `if DEBUG: print(args)` while that is false."""
    found = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
    # A name that any function binds may be a local one, or may have another value by then.
    bound = {each.arg for function in found for each in ast.walk(function) if isinstance(each, ast.arg)}
    bound |= {each.id for function in found for each in _names(function) if not isinstance(each.ctx, ast.Load)}
    flags = {name: value for name, value in constants.items() if name not in bound and type(value) in ATOMS}
    running = [function for function in found if getattr(function, "name", "<lambda>") in functions]
    live = {name for function in running for name in _live_names(function, flags)}
    return {each.id for function in running for each in _names(function)} - live


def _names(root: ast.AST) -> Iterator[ast.Name]:
    return (node for node in ast.walk(root) if isinstance(node, ast.Name))


def _live_names(function: ast.AST, flags: dict[str, Any]) -> Iterator[str]:
    pending = [function]
    while pending:
        if isinstance(node := pending.pop(), ast.Name):
            yield node.id
        elif isinstance(node, ast.If | ast.IfExp) and (truth := _truth(node.test, flags)) is not None:
            taken = node.body if truth else node.orelse
            pending += [node.test, *(taken if isinstance(taken, list) else [taken])]
        else:
            pending += ast.iter_child_nodes(node)


def _truth(test: ast.expr, flags: dict[str, Any]) -> bool | None:
    if all(isinstance(node, _PLAIN) for node in ast.walk(test) if isinstance(node, ast.expr)):
        with contextlib.suppress(Exception):
            return bool(eval(compile(ast.Expression(test), "<test>", "eval"), {"__builtins__": {}}, flags))
    return None
