"""The main script as a child sees it after importing it again."""

from __future__ import annotations

import ast
import dataclasses
import functools
import os
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spawnsafe._project import main_guard
from spawnsafe._project.main_guard import Guard
from spawnsafe._project.module_tops import dotted_name
from spawnsafe._received import received
from spawnsafe._upstream import mp_internals

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass
class Script:
    """What the source says about each global of the main script."""

    path: str
    module: str | None  # for `python -m module`
    tree: ast.Module | None = field(default=None, repr=False)  # None if it can't be read
    guard: Guard = Guard.CERTAIN
    # True if the file has changed since this process ran it, so that line numbers mean nothing.
    is_edited: bool = False
    on_import: set[str] = field(default_factory=set)
    # The words that may name a module which an import of the script imports: in its imports, and the calls it makes.
    import_words: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)  # what it is sure to import, as `imports_at_top` says
    # The names in the imports whose results it never uses, as with a module that registers something in a library.
    imports_for_effect: set[str] = field(default_factory=set)
    under_guard: set[str] = field(default_factory=set)
    deleted: set[str] = field(default_factory=set)  # the names in its `del` statements
    guarded_lines: list[range] = field(default_factory=list)
    # For each global that a function assigns, the names of those functions.
    setters: dict[str, set[str]] = field(default_factory=dict)
    # For each global, the names of the functions that test whether it exists.
    testers: dict[str, set[str]] = field(default_factory=dict)
    binders: set[str] = field(default_factory=set)  # the functions that write to `globals()`
    read_only_on_errors: set[str] = field(default_factory=set)  # what its functions read only in `except` clauses

    def binds(self, name: str) -> bool:
        """Return whether an import is sure to bind the name."""
        from_star_import = "*" in self.on_import and name not in self.under_guard and name not in self.setters
        return name in self.on_import or from_star_import or name.startswith("__") or self.tree is None

    def is_guarded(self, code: types.CodeType) -> bool:
        """Return whether an import does not reach the definition of this code."""
        if self.is_edited:
            return getattr(code, "co_qualname", code.co_name).partition(".")[0] in self.under_guard
        generated = code.co_filename.startswith("<")  # such as a dataclass's methods
        return not generated and any(code.co_firstlineno in lines for lines in self.guarded_lines)

    def copes_without(self, name: str, travelling: set[str]) -> bool:
        """Whether code that reads a global is ready for its absence, as when each process makes it on first use."""
        return not travelling.isdisjoint(self.testers.get(name, ()))


# The source of the script as it was when this process ran it, once a reading has shown that.
_as_run: dict[str, bytes] = {}


def reimportable() -> Script | None:
    """Return the script, unless importing it would surely launch again."""
    script = current()
    return script if script and script.guard is not Guard.NONE else None


def surely_guarded() -> Script | None:
    """Return the script for a start that torch would not make. Its top must then never run again unchecked."""
    script = current()
    return script if script and script.guard is Guard.CERTAIN else None


def why_torch_fails(script: Script | None) -> str:
    """Return why torch's child would fail to import `__main__`, if it would."""
    if script is not None:
        return "the script has no main guard" * (script.guard is Guard.NONE)
    main = sys.modules["__main__"]
    has_no_file = getattr(main, "__spec__", None) is None and not os.path.isfile(getattr(main, "__file__", __file__))
    return "the script has no file" * has_no_file


def current() -> Script | None:
    """Return the script, if there is one that a child could import. Otherwise its code travels by value."""
    main = sys.modules["__main__"]
    module, file = getattr(getattr(main, "__spec__", None), "name", None), getattr(main, "__file__", None)
    if file is None or (module or "").rpartition(".")[2] == "__main__" or _main_came_by_value():
        return None
    path = os.path.normpath(os.path.join(mp_internals.original_directory(), file))
    frames = [] if mp_internals.is_imported_script(main) else main_guard.main_thread_frames()
    if (frames and frames[0].namespace is not vars(main)) or not (module or os.path.isfile(path)):
        return None
    try:
        source = _as_run.get(path) or Path(path).read_bytes()
        tree = main_guard.parse(source)
        is_edited = path not in _as_run and bool(frames) and not _has_same_lines(tree, frames[0].code)
    except (OSError, SyntaxError, ValueError):
        return Script(path, module)
    if is_edited:  # no line of the stack can be found in the file, so nothing is sure
        edited = _read_script(path, module, tree, None)
        return dataclasses.replace(edited, guard=Guard.CERTAIN if edited.guarded_lines else Guard.DOUBTFUL)
    _as_run[path] = source
    script = _read_script(path, module, tree, frames[0].line if frames else 0)
    return dataclasses.replace(script, guard=main_guard.judge(tree, frames))


def setters_in(namespace: Mapping[str, Any]) -> dict[str, set[str]]:
    """Return the functions that assign each global of any module, other than those that its import calls."""
    try:
        return _read_script("", None, main_guard.parse(Path(namespace["__file__"]).read_bytes()), 0).setters
    except (KeyError, TypeError, OSError, SyntaxError, ValueError):
        return {}


@functools.lru_cache(maxsize=1)
def _has_same_lines(tree: ast.Module, running: types.CodeType) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code = compile(tree, running.co_filename, "exec", dont_inherit=True)
    return {line for *_, line in code.co_lines()} == {line for *_, line in running.co_lines()}


@functools.lru_cache(maxsize=8)
def _read_script(path: str, module: str | None, tree: ast.Module, launch_line: int | None) -> Script:
    script = Script(path, module, tree, is_edited=launch_line is None)
    _record_statements(script, tree.body, launch_line or 0)
    _find_setters(script, tree, launch_line or 0)
    used = _names(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and used.isdisjoint(_bound(node)):
            script.imports_for_effect.update(alias.name for alias in node.names)
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    script.deleted = {name.id for name in names if isinstance(name.ctx, ast.Del)}
    return script


def _main_came_by_value() -> bool:
    return any(entry.module_globals is sys.modules["__main__"] for entry in list(received.entries.values()))


def _record_statements(script: Script, statements: Iterable[ast.stmt], launch_line: int) -> None:
    for statement in statements:
        if not isinstance(statement, ast.If):
            if launch_line in _lines([statement]) and isinstance(statement, ast.Try | ast.With):
                _record_statements(script, statement.body, launch_line)
            else:
                _record_import(script, statement)
            continue
        taken = main_guard.truth_on_import(statement.test)
        for branch, runs_if in ((statement.body, True), (statement.orelse, False)):
            if taken is (not runs_if) or (taken is None and launch_line in _lines(branch)):
                script.guarded_lines.append(_lines(branch))
                script.under_guard.update(name for node in branch for name in _bound(node))
            else:
                _record_statements(script, branch, launch_line)


def _record_import(script: Script, statement: ast.stmt) -> None:
    script.on_import.update(_bound(statement))
    for node in _in_scope(statement):
        if isinstance(node, ast.Import | ast.ImportFrom):
            script.import_words.update(part for name in main_guard.dotted_names(node) for part in name.split("."))
            script.imports.update(imported_by(node))
        elif isinstance(node, ast.Call):
            script.import_words.add(getattr(node.func, "attr", None) or getattr(node.func, "id", ""))


def imported_by(node: Any) -> frozenset[str]:
    """Return the dotted names in an import statement, as `imports_at_top` does."""
    module = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
    return frozenset(dotted_name(module, alias.name) for alias in node.names)


def _find_setters(script: Script, tree: ast.Module, launch_line: int) -> None:
    called_on_import = {
        node.func.id
        for statement in tree.body
        for node in _in_scope(statement)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        if node.lineno != launch_line and not any(node.lineno in lines for lines in script.guarded_lines)
    }
    handling = {node for each in ast.walk(tree) if isinstance(each, ast.ExceptHandler) for node in ast.walk(each)}
    in_functions = {node for each in ast.walk(tree) if isinstance(each, _SCOPES) for node in ast.walk(each)}
    script.read_only_on_errors = _ids(handling) - _ids(in_functions - handling)
    for function in ast.walk(tree):
        if isinstance(function, _FUNCTIONS):
            nodes = [node for statement in function.body for node in _in_scope(statement)]
            script.binders.update([function.name] * any(map(_writes_to_globals, nodes)))
            for name in _tested_for_existence(nodes):
                script.testers.setdefault(name, set()).add(function.name)
            declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
            for name in declared and declared.intersection(n for part in function.body for n in _bound(part)):
                if function.name in called_on_import:
                    script.on_import.add(name)
                else:
                    script.setters.setdefault(name, set()).add(function.name)


def _tested_for_existence(nodes: list[ast.AST]) -> Iterator[str]:
    """Yield the names that a function looks up in `globals()`, or reads while it is ready for a NameError."""
    for node in nodes:
        if isinstance(node, ast.Try):
            for handler in node.handlers:
                read = _names(*node.body)
                yield from read if handler.type and "NameError" in _names(handler.type) else read & {*_bound(handler)}
        elif isinstance(node, ast.With) and "NameError" in _names(*node.items):
            yield from _names(*node.body)
        elif isinstance(node, ast.Compare | ast.Call) and _names(node) & {"globals", "__name__", "__main__"}:
            parts = [node.left] if isinstance(node, ast.Compare) else node.args
            yield from (part.value for part in parts if isinstance(part, ast.Constant) and type(part.value) is str)


def _writes_to_globals(node: Any) -> bool:
    is_store = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return (is_store or getattr(node, "attr", "") == "update") and "globals" in _names(node.value)


def _names(*roots: ast.AST) -> set[str]:
    return _ids(node for root in roots for node in ast.walk(root))


def _ids(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _lines(statements: list[ast.stmt]) -> range:
    if not statements:
        return range(0)
    first = min(node.lineno for node in [statements[0], *getattr(statements[0], "decorator_list", ())])
    return range(first, (statements[-1].end_lineno or first) + 1)


def _in_scope(root: ast.AST) -> Iterator[ast.AST]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES) and not (isinstance(node, ast.AnnAssign) and node.value is None):
            pending.extend(ast.iter_child_nodes(node))


def _bound(statement: ast.AST) -> Iterator[str]:
    for node in _in_scope(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
