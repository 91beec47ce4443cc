"""Reads from the source whether the project changes a library's object after importing the module that holds it.

Nothing can be read from a native object itself, so the names of the methods that are called on it have to tell.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
import sys
import types
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from spawnsafe._project import main_guard, sources
from spawnsafe._project.bytecode import words_in
from spawnsafe._project.modules import Project, is_dunder

_CHANGES = re.compile(r"(set|add|append|insert|update|remove|clear|load|train|fit|apply|register|seed)([_A-Z].*)?")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def is_changed_later(obj: object, name: str, project: Project, except_by: Container[str]) -> bool:
    """Return whether code under the guard, or a function other than these, changes an object that goes by this name."""
    for namespace in project.modules.values():
        if (code := sources.code_of(namespace)) and name in words_in(code):
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # there is only bytecode
                parts = _late_code(_tree(namespace["__file__"], code), except_by, _named_in_others(namespace, project))
                changed = filter(None, (_changed_by(node) for part in parts for node in ast.walk(part)))
                if any(_value_of(node, namespace) is obj for node in changed):
                    return True
    return False


@functools.lru_cache(maxsize=64)
def _tree(path: str, code: types.CodeType) -> ast.Module:
    """Read a file once for each `code` that it has given, so that a later edit changes nothing."""
    return main_guard.parse(Path(path).read_bytes())


def _named_in_others(namespace: dict[str, Any], project: Project) -> set[str]:
    codes = (sources.code_of(each) for each in project.modules.values() if each is not namespace)
    return set().union(*map(words_in, filter(None, codes)))


def _late_code(tree: ast.Module, except_by: Container[str], named_elsewhere: set[str]) -> Iterator[ast.AST]:
    """Yield the statements under a guard, and the functions that something calls, but not the module's top."""
    pending: list[ast.AST] = [tree]
    functions, called = [], set()
    while pending:
        if isinstance(node := pending.pop(), _FUNCTIONS):
            functions.append(node)
        elif isinstance(node, ast.If) and main_guard.truth_on_import(node.test) is False:
            yield from node.body
        else:
            called.add(_last_name(node.func) if isinstance(node, ast.Call) else None)
            pending += ast.iter_child_nodes(node)
    named = named_elsewhere.union(filter(None, map(_last_name, ast.walk(tree)))) - called
    may_run = (each for each in functions if each.name in named or is_dunder(each.name))
    yield from (each for each in may_run if each.name not in except_by)


def _changed_by(node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _CHANGES.fullmatch(node.func.attr):
        return node.func.value
    return node.value if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) else None


def _value_of(node: ast.expr, namespace: dict[str, Any]) -> object:
    """Return what a dotted name means among these globals, without running any code."""
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_of(node.value, namespace), node.attr, None)
    return namespace.get(node.id, sys.modules.get(node.id)) if isinstance(node, ast.Name) else None


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)
