"""Tells which settings the parent may have changed before it imported a module under the guard or in a function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project import main_guard, top_imports
from spawnsafe._project.main_script import imported_by
from spawnsafe._project.reachable import ReachableCode
from spawnsafe._upstream import mp_internals

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_Code = list[ast.stmt]


@functools.lru_cache(maxsize=1)
def names_before(tree: ast.Module, late: tuple[str, ...], modules: frozenset[str]) -> dict[str, frozenset[str]]:
    """Return, for each late module, the names in the code before its import, but not those changed only after it."""
    guards = (node for node in tree.body if isinstance(node, ast.If) and main_guard.truth_on_import(node.test) is False)
    guarded = [statement for guard in guards for statement in guard.body]
    found: dict[str, frozenset[str]] = {}
    for statement, earlier, later in _import_statements(tree, guarded):
        for module in top_imports.closure(imported_by(statement), modules).intersection(late):
            names = _with_what_they_call(frozenset(_names(earlier))) - (_changed(later) - _changed(earlier))
            found[module] = found.get(module, names) & names  # nothing tells which statement came first
    # Where the script does not import a module itself, all of `main()` may have run.
    return {module: found.get(module, _with_what_they_call(frozenset(_names(guarded)))) for module in late}


def _import_statements(tree: ast.Module, guarded: _Code) -> Iterator[tuple[ast.stmt, _Code, _Code]]:
    """Yield each late import, the code before it in its block and under the guard, and that after it in its block."""
    blocks: list[tuple[_Code, _Code]] = [(guarded, [])]
    for function in (node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)):
        call = next((index for index, each in enumerate(guarded) if function.name in _names([each])), None)
        blocks.append((function.body, guarded[:call]))
    for block, outside in blocks:
        nodes = [node for statement in block for node in ast.walk(statement) if isinstance(node, ast.stmt)]
        for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
            earlier = [*outside, *(each for each in nodes if (each.end_lineno or 0) < node.lineno)]
            yield node, earlier, [each for each in nodes if each.lineno > node.lineno]


def _changed(code: _Code) -> set[str]:
    """Return the names in what is assigned to, or has a method called on it for the effect."""
    nodes = [node for statement in code for node in ast.walk(statement)]
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    calls = (node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
    return _names([*stored, *(call.func.value for call in calls if isinstance(call.func, ast.Attribute))])


def _names(roots: Iterable[ast.AST]) -> set[str]:
    nodes = (node for root in roots for node in ast.walk(root))
    return {name for node in nodes if (name := getattr(node, "id", None) or getattr(node, "attr", None))}


@functools.lru_cache(maxsize=32)
def _with_what_they_call(names: frozenset[str]) -> frozenset[str]:
    """Add the names in the project's functions that these lead to."""
    script, code = mp_internals.script_globals(), ReachableCode()
    values = [script[name] for name in names if name in script]
    values += [each for value in values for name, each in namespace_of(value).items() if name in names]
    code.add(*filter(callable, values))
    return names | code.mentioned
