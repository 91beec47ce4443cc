"""Reads `if` statements and the call stack to tell whether importing the script would launch again."""

from __future__ import annotations

import ast
import enum
import functools
import itertools
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from spawnsafe._base.inspection import names_in
from spawnsafe._project.origin import is_project
from spawnsafe._upstream import python_internals

_CONDITIONAL = (ast.If, ast.IfExp, ast.While, ast.Match, ast.BoolOp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Names and strings that are of use only to code which asks whether it runs in a child.
_ONLY_IDENTITY = frozenset({"current_process", "parent_process", "MainProcess", "__main__", "__mp_main__"})
# A file that tells by itself whether it runs in a child does so through one of these.
_IDENTITY = _ONLY_IDENTITY | {"__spec__", "environ", "getenv", "getpid", "getppid"}


class Guard(enum.Enum):
    CERTAIN = enum.auto()  # a test of `__name__` that fails in a child
    DOUBTFUL = enum.auto()  # some other test, which only importing the script can settle
    NONE = enum.auto()


@functools.lru_cache(maxsize=32)
def parse(source: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has already said what it had to about this file
        return ast.parse(source)


def truth_on_import(test: ast.expr) -> bool | None:
    """Return what a test on `__name__`, however it is spelled, gives in a child. None if it depends on more."""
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


class FrameInfo(NamedTuple):
    """Where a frame is. Holding the frames themselves would keep the caller's objects alive in a cycle."""

    namespace: dict[str, Any]
    code: types.CodeType
    line: int


def main_thread_frames() -> list[FrameInfo]:
    """Return the main thread's stack from the innermost module that runs as `__main__`, outermost first."""
    frames = []
    frame = python_internals.main_thread_frame()
    while frame is not None:
        frames.append(FrameInfo(frame.f_globals, frame.f_code, frame.f_lineno))
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            return frames[::-1]
        frame = frame.f_back
    return []


def judge(tree: ast.Module, frames: list[FrameInfo]) -> Guard:
    """Return what stands between the top of the script and this call."""
    if not frames:
        return Guard.CERTAIN
    in_script = [frame.namespace is frames[0].namespace for frame in frames]
    if any(_is_under_test_of_name(tree, frame.line) for frame in itertools.compress(frames, in_script)):
        return Guard.CERTAIN
    if threading.current_thread() is not threading.main_thread():
        return Guard.DOUBTFUL if _words(tree) & _IDENTITY else Guard.NONE
    # A library that calls back into the script, as a decorator for main functions does, may be the guard.
    if any(inner and not outer for outer, inner in itertools.pairwise(in_script)):
        return Guard.DOUBTFUL
    sources = (
        tree if is_script else _project_source(frame.namespace)
        for frame, is_script in zip(frames, in_script, strict=True)
    )
    return Guard.DOUBTFUL if any(map(_may_hold_back, frames, sources)) else Guard.NONE


@functools.lru_cache(maxsize=32)
def _is_under_test_of_name(tree: ast.Module, line: int) -> bool:
    for node in _enclosing(tree, line):
        if isinstance(node, ast.If) and (taken := truth_on_import(node.test)) is not None:
            branch = node.orelse if taken else node.body
            if branch and branch[0].lineno <= line <= (branch[-1].end_lineno or 0):
                return True
    return False


def _enclosing(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from _enclosing(child, line)


def _may_hold_back(frame: FrameInfo, tree: ast.Module | None) -> bool:
    """Whether a frame has come to its line through a test. In a library, only one that asks for its process counts."""
    if tree is None:
        is_ours = str(frame.namespace.get("__name__")).partition(".")[0] in (
            "spawnsafe",
            "torch",
            *sys.stdlib_module_names,
        )
        return not is_ours and not _ONLY_IDENTITY.isdisjoint(names_in(frame.code))
    knows_itself = bool(_words(tree) & _IDENTITY)
    return any(knows_itself or _asks_elsewhere(test, tree) for test in _deciding_tests(tree, frame.line))


def _deciding_tests(tree: ast.Module, line: int) -> Iterator[ast.AST]:
    """Yield the tests that decide whether a line is reached: those around it, and those of earlier returns."""
    for node in _enclosing(tree, line):
        if isinstance(node, _CONDITIONAL):
            yield getattr(node, "test", None) or getattr(node, "subject", node)
        elif isinstance(node, ast.Name) and node.id == "__name__":  # the line passes it to what launches
            yield ast.Call(node, [], [])
        elif isinstance(node, _FUNCTIONS):
            earlier = (part for part in ast.walk(node) if isinstance(part, ast.If) and part.lineno < line)
            yield from (part.test for part in earlier if any(isinstance(each, ast.Return) for each in ast.walk(part)))


def _asks_elsewhere(test: ast.AST, tree: ast.Module) -> bool:
    """Whether a test calls something or reads an imported name, either of which may know which process this is."""
    imported = {node.asname or node.name.partition(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    return any(isinstance(node, ast.Call) or getattr(node, "id", None) in imported for node in ast.walk(test))


def _project_source(namespace: dict[str, Any]) -> ast.Module | None:
    if not isinstance(file := namespace.get("__file__"), str) or not is_project(namespace):
        return None
    try:
        return parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=1)
def _words(tree: ast.AST) -> set[object]:
    """Return the names, attributes and strings in some code."""
    return {
        getattr(node, "id", None)
        or getattr(node, "attr", None)
        or (node.value if isinstance(node, ast.Constant) else None)
        for node in ast.walk(tree)
    }
