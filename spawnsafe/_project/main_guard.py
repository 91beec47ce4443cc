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

from spawnsafe._base.inspection import names_in, namespace_of
from spawnsafe._project.origin import is_core, is_project
from spawnsafe._upstream import python_internals

_CONDITIONAL = (ast.If, ast.IfExp, ast.While, ast.Match, ast.BoolOp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Names and strings that are of use only to code which asks whether it runs in a child.
_ONLY_IDENTITY = frozenset({"current_process", "parent_process", "MainProcess", "__main__", "__mp_main__"})
# A file that tells by itself whether it runs in a child does so through one of these.
_IDENTITY = _ONLY_IDENTITY | {"__spec__", "getpid", "getppid"}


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
        return Guard.DOUBTFUL if _knows_its_process(tree) else Guard.NONE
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
    """Whether a frame has come to its line through a test whose answer may be another in a child."""
    if tree is None:
        return not is_core(str(frame.namespace.get("__name__"))) and not _ONLY_IDENTITY.isdisjoint(names_in(frame.code))
    if any(isinstance(node, ast.Name) and node.id == "__name__" for node in _enclosing(tree, frame.line)):
        return True  # the line passes it to what launches
    tests = list(_deciding_tests(tree, frame.line))
    return bool(tests) and any(map(_knows_its_process, [tree, *_modules_asked(tests, tree)]))


def _deciding_tests(tree: ast.Module, line: int) -> Iterator[ast.AST]:
    """Yield the tests that decide whether a line is reached: those around it, and those of earlier returns."""
    for node in _enclosing(tree, line):
        if isinstance(node, _CONDITIONAL):
            yield getattr(node, "test", None) or getattr(node, "subject", node)
        elif isinstance(node, _FUNCTIONS):
            earlier = (part for part in ast.walk(node) if isinstance(part, ast.If) and part.lineno < line)
            yield from (part.test for part in earlier if any(isinstance(each, ast.Return) for each in ast.walk(part)))


def _modules_asked(tests: list[ast.AST], tree: ast.Module) -> Iterator[ast.Module]:
    """Yield the project's modules that a file imports, if one of the tests calls something or reads an import."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    bound = {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}
    parts = (node for test in tests for node in ast.walk(test))
    if any(isinstance(node, ast.Call) or getattr(node, "id", None) in bound for node in parts):
        names = {name.rpartition(".")[2] for node in imports for name in dotted_names(node)}
        modules = (module for name, module in list(sys.modules.items()) if name.rpartition(".")[2] in names)
        yield from filter(None, map(_project_source, map(namespace_of, modules)))


def dotted_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    """Return the names in an import statement, any of which may be a module's."""
    return [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]


def _project_source(namespace: dict[str, Any]) -> ast.Module | None:
    if not isinstance(file := namespace.get("__file__"), str) or not is_project(namespace):
        return None
    try:
        return parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(maxsize=32)
def _knows_its_process(tree: ast.Module) -> bool:
    """Return whether a file can tell a child from its parent, other than by a plain guard at its top level."""
    guards = [each for each in tree.body if isinstance(each, ast.If) and truth_on_import(each.test) is not None]
    parts = [*(each for each in tree.body if each not in guards), *(line for g in guards for line in g.body + g.orelse)]
    nodes = [node for part in parts for node in ast.walk(part)]
    return any(_word(node) in _IDENTITY for node in nodes) or _reads_a_variable_that_it_sets(nodes)


def _reads_a_variable_that_it_sets(nodes: list[ast.AST]) -> bool:
    """Return whether code names a variable again that it sets. Any other has the same value in a child."""
    keys: list[ast.AST] = []
    for node in nodes:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and _word(node.value) == "environ":
            keys.append(node.slice)
        elif isinstance(node, ast.Call) and _word(node.func) == "setdefault":
            keys += node.args[:1] * (_word(getattr(node.func, "value", node)) == "environ")
    names = set(map(_word, keys)) - {None}
    return any(_word(node) in names and node not in keys for node in nodes)


def _word(node: ast.AST) -> object:
    """Return the name, attribute or constant that a node is."""
    if isinstance(node, ast.Constant):
        return node.value
    return getattr(node, "id", None) or getattr(node, "attr", None)
