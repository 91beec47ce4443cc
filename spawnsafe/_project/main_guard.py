"""Reads `if` statements and the call stack to tell whether importing the script would launch again."""

from __future__ import annotations

import ast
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
from spawnsafe._project.origin import is_project
from spawnsafe._upstream import python_internals

_CONDITIONAL = (ast.If, ast.IfExp, ast.While, ast.Match, ast.BoolOp)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Names and strings that are of use only to code which asks whether it runs in a child.
_ONLY_IDENTITY = frozenset({"current_process", "parent_process", "MainProcess", "__main__", "__mp_main__"})
# Any way for code to tell that it runs in a child goes through one of these.
_IDENTITY = _ONLY_IDENTITY | {"__name__", "__spec__", "environ", "getenv", "getpid", "getppid", "modules"}
# By the script and the stack. A DataLoader asks again for each epoch.
_verdicts: dict[tuple[Any, ...], bool] = {}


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


def launches_on_import(tree: ast.Module, frames: list[FrameInfo], surely: bool) -> bool:
    """Return whether nothing between the top of the script and this call could hold a child back.

    Unless it must be `surely` so, a test counts only if it is seen to depend on which process this is.
    """
    if not frames:
        return False
    if threading.current_thread() is not threading.main_thread():
        return not _knows_itself(tree)
    key = tree, surely, *((frame.code, frame.line) for frame in frames)
    if key not in _verdicts:
        _verdicts[key] = _is_unconditional(tree, frames, surely)
    return _verdicts[key]


@functools.lru_cache(maxsize=1)
def _knows_itself(tree: ast.Module) -> bool:
    return _mentions(tree, _IDENTITY)


def _is_unconditional(tree: ast.Module, frames: list[FrameInfo], surely: bool) -> bool:
    in_script = [frame.namespace is frames[0].namespace for frame in frames]
    # A library that calls back into the script, as a decorator for main functions does, may be the guard.
    if any(inner and not outer for outer, inner in itertools.pairwise(in_script)):
        return False
    for frame in itertools.compress(frames, in_script) if surely else ():
        if any(_may_hold_back(node, frame.line, _knows_itself(tree)) for node in enclosing(tree, frame.line)):
            return False
    return not _other_module_may_guard(tree, frames)


def enclosing(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from enclosing(child, line)


def _may_hold_back(node: ast.AST, line: int, knows_itself: bool) -> bool:
    if isinstance(node, _CONDITIONAL):
        test = getattr(node, "test", node)
        return knows_itself or any(isinstance(part, ast.Call) for part in ast.walk(test))
    if isinstance(node, _FUNCTIONS):
        return knows_itself and any(isinstance(part, ast.Return) and part.lineno < line for part in ast.walk(node))
    return isinstance(node, ast.Name) and node.id == "__name__"


def _other_module_may_guard(script: ast.Module, frames: list[FrameInfo]) -> bool:
    """Return whether a test on the way here depends on what another module knows of this process."""
    tests = list(_deciding_tests(script, frames[0].line))
    project = {id(frames[0].namespace): frames[0].namespace}
    for frame in frames[1:]:
        package = str(frame.namespace.get("__name__")).partition(".")[0]
        if frame.namespace is frames[0].namespace:
            tests += _deciding_tests(script, frame.line)
        elif package in ("spawnsafe", "torch") or package in sys.stdlib_module_names:
            continue
        elif (tree := _project_source(frame.namespace)) is not None:
            project[id(frame.namespace)] = frame.namespace
            tests += _deciding_tests(tree, frame.line + _lines_moved(tree, frame.code))
        elif not _ONLY_IDENTITY.isdisjoint(names_in(frame.code)):
            return True
    if not tests:
        return False
    names = _names_that_tell([script, *filter(None, map(_project_source, _with_imports(list(project.values()))))])
    return any(_mentions(test, names) for test in tests)


def _deciding_tests(tree: ast.Module, line: int) -> Iterator[ast.AST]:
    """Yield the tests that decide whether a line is reached: those around it, and those of earlier returns."""
    for node in enclosing(tree, line):
        if isinstance(node, _CONDITIONAL):
            yield getattr(node, "test", None) or getattr(node, "subject", node)
        elif isinstance(node, _FUNCTIONS):
            for part in ast.walk(node):
                if isinstance(part, ast.If) and part.lineno < line:  # noqa: SIM102
                    if any(isinstance(inner, ast.Return) for inner in ast.walk(part)):
                        yield part.test


def _lines_moved(tree: ast.Module, code: types.CodeType) -> int:
    """Return by how many lines an edit of its file has moved a function since it was imported."""
    functions = (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS) and node.name == code.co_name)
    moves = (min(part.lineno for part in (node, *node.decorator_list)) - code.co_firstlineno for node in functions)
    return min(moves, key=abs, default=0)


def _project_source(namespace: dict[str, Any]) -> ast.Module | None:
    if not isinstance(file := namespace.get("__file__"), str) or not is_project(namespace):
        return None
    try:
        return parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return None


def _with_imports(namespaces: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield these modules' globals, and those of the modules that they import."""
    names: set[str] = set()
    for namespace in namespaces:
        yield namespace
        for node in ast.walk(_project_source(namespace) or ast.Pass()):
            if isinstance(node, ast.Import | ast.ImportFrom):
                dotted = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                names.update(name.rpartition(".")[2] for name in dotted)
    yield from (namespace_of(module) for name, module in list(sys.modules.items()) if name.rpartition(".")[2] in names)


def _names_that_tell(trees: list[ast.Module]) -> set[str]:
    """Return the names whose values may differ in a child: the sources of that, and what is defined from them."""
    definitions: list[tuple[set[str], set[str]]] = []
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, _FUNCTIONS):
            if any(isinstance(part, ast.Return) and part.value for part in ast.walk(node)):
                definitions.append(({node.name}, _words(node)))
        elif isinstance(node, ast.alias) and node.asname:
            definitions.append(({node.asname}, {node.name}))
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            definitions.append((_assigned(node), _words(node)))
        elif isinstance(node, ast.If) and truth_on_import(node.test) is None:
            definitions.append((_assigned(node), _words(node.test)))
    # A variable tells only if the project itself sets it, and `modules` is mostly torch's method.
    names = {word for tree in trees for word in _variables_set(tree)} | _IDENTITY - {"environ", "getenv", "modules"}
    while more := {name for bound, used in definitions if not used.isdisjoint(names) for name in bound} - names:
        names |= more
    return names


def _variables_set(tree: ast.Module) -> Iterator[str]:
    """Yield the words with which code names the environment variables that it sets."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and "environ" in _words(node.value):
            yield from _words(node.slice)
        elif isinstance(node, ast.Call) and _words(node.func) >= {"environ", "setdefault"} and node.args:
            yield from _words(node.args[0])


def _assigned(root: ast.AST) -> set[str]:
    targets = (node for node in ast.walk(root) if isinstance(getattr(node, "ctx", None), ast.Store))
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in targets} - {""}


def _mentions(root: ast.AST, names: set[str] | frozenset[str]) -> bool:
    return not _words(root).isdisjoint(names)


def _words(root: ast.AST) -> set[str]:
    """Return the names, attributes and strings in some code."""
    # `getLogger(__name__)` and `cls.__name__` are in most scripts and decide nothing.
    passed = {id(argument) for node in ast.walk(root) if isinstance(node, ast.Call) for argument in node.args}
    words = set()
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and not (node.id == "__name__" and id(node) in passed):
            words.add(node.id)
        elif isinstance(node, ast.Attribute) and node.attr != "__name__":
            words.add(node.attr)
        elif isinstance(node, ast.Constant) and type(node.value) is str:
            words.add(node.value if node.value in _ONLY_IDENTITY else repr(node.value))
    return words
