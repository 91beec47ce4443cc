"""Reads `if` statements and the call stack to tell whether importing the script would launch again."""

from __future__ import annotations

import ast
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from spawnsafe._upstream import python_internals

_CONDITIONAL = (ast.If, ast.IfExp, ast.While, ast.Match, ast.BoolOp)
# Any way for a script to tell that it runs in a child goes through one of these names.
_IDENTITY = frozenset(
    {"__name__", "__spec__", "current_process", "parent_process", "environ", "getenv", "getpid", "getppid", "modules"}
)


def truth_on_import(test: ast.expr) -> bool | None:
    """What a test on `__name__`, however it is spelled, gives in a child. None if it depends on more."""
    if isinstance(test, ast.BoolOp):
        decisive = isinstance(test.op, ast.Or)
        values = [truth_on_import(value) for value in test.values]
        return decisive if decisive in values else None if None in values else not decisive
    if {node.id for node in ast.walk(test) if isinstance(node, ast.Name)} != {"__name__"}:
        return None
    try:
        return bool(eval(compile(ast.Expression(test), "<guard>", "eval"), {"__name__": "__mp_main__"}))
    except Exception:
        return None


class Place(NamedTuple):
    """Where a frame is. Holding the frames themselves would keep the caller's objects alive in a cycle."""

    f_globals: dict[str, Any]
    f_lineno: int


def main_thread_frames() -> list[Place]:
    """The main thread's stack from the innermost module that runs as `__main__`, outermost first."""
    places = []
    frame = python_internals.main_thread_frame()
    while frame is not None:
        places.append(Place(frame.f_globals, frame.f_lineno))
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return places[::-1]
        frame = frame.f_back
    return []


def surely_launches_on_import(tree: ast.Module, frames: list[Place]) -> bool:
    if not frames:
        return False
    knows_itself = _mentions_identity(tree)
    if threading.current_thread() is not threading.main_thread():
        return not knows_itself
    in_script = [frame.f_globals is frames[0].f_globals for frame in frames]
    # A library that calls back into the script, as a decorator for main functions does, may be the guard.
    if any(inner and not outer for outer, inner in itertools.pairwise(in_script)):
        return False
    for frame in itertools.compress(frames, in_script):
        for node in enclosing(tree, frame.f_lineno):
            if _may_hold_back(node, frame.f_lineno, knows_itself):
                return False
    return True


def enclosing(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from enclosing(child, line)


def _may_hold_back(node: ast.AST, line: int, knows_itself: bool) -> bool:
    if isinstance(node, _CONDITIONAL):
        test = getattr(node, "test", node)
        return knows_itself or any(isinstance(part, ast.Call) for part in ast.walk(test))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return knows_itself and any(isinstance(part, ast.Return) and part.lineno < line for part in ast.walk(node))
    return isinstance(node, ast.Name) and node.id == "__name__"


def _mentions_identity(tree: ast.Module) -> bool:
    # `getLogger(__name__)` and `cls.__name__` are in most scripts and decide nothing.
    passed = {id(argument) for node in ast.walk(tree) if isinstance(node, ast.Call) for argument in node.args}
    return any(
        (isinstance(node, ast.Name) and node.id in _IDENTITY and id(node) not in passed)
        or (isinstance(node, ast.Attribute) and node.attr in _IDENTITY and node.attr != "__name__")
        for node in ast.walk(tree)
    )
