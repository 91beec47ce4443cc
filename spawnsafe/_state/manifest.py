"""The one answer to "what does a child with torch's start lack?": lists of names and checksums, and their comparison.

For `check` and for a failed rank, the child lists all of its state and the parent compares. For a start, the parent
lists what the child's code reads, and the child compares, so that nobody waits.
"""

from __future__ import annotations

import contextlib
import logging
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project import sources
from spawnsafe._project.bytecode import attribute_uses
from spawnsafe._project.modules import Project
from spawnsafe._project.reachable import ReachableCode
from spawnsafe._project.receiver_imports import module_code
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._report.report import Report, warn
from spawnsafe._state import findings, logs, providers, random_streams, settings
from spawnsafe._state.checksums import checksums, digest, is_changed_in_place
from spawnsafe._state.contents import modules_to_send, state_by_path
from spawnsafe._state.libraries import libraries_beside
from spawnsafe._upstream import mp_internals
from spawnsafe._upstream.python_internals import global_uses

_NAMES_SHOWN, _MOST_READS = 8, 300


class Piece(NamedTuple):
    """The name of a piece of state. `module` is what a child must have imported in order to have it."""

    module: str
    name: str
    is_global: bool = False  # or an attribute of one of the project's classes

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.is_global else self.name


Checksums = Mapping[Piece, frozenset[int]]


class Manifest(NamedTuple):
    """A process's state, without its values."""

    modules: frozenset[str]
    checksums: Checksums


def of_everything() -> Manifest:
    project = Project()
    found = {piece: checksums(value) for piece, value in (*_globals(project), *_settings(project))}
    return Manifest(frozenset({"", *project.libraries, *project.modules}), found)


def lacked_by(child: Manifest) -> list[str]:
    """Return the names of what this process has set and a child has not."""
    project = Project()
    values = dict([*_globals(project), *_settings(project)])
    return _differences({piece: checksums(value) for piece, value in values.items()}, child, values, project)


def failure_notes(child: Manifest, error: str) -> list[str]:
    """Return the note for the error of a rank that has failed. The rank may have assigned a value itself."""
    with contextlib.suppress(Exception):  # nothing may hide the rank's own error
        unbound = mp_internals.script_globals().keys() & re.findall(r"name '(\w+)' is not defined", error)
        if found := [*(f"__main__.{name}" for name in unbound), *lacked_by(child)]:
            more = f" and {len(found) - _NAMES_SHOWN} more" * (len(found) > _NAMES_SHOWN)
            return [
                f"When it failed, the rank lacked the parent's value of {', '.join(found[:_NAMES_SHOWN])}{more}.\n"
                f"If it needs that, launch with {findings.SWITCH}."
            ]
    return []


def of_reads(code: ReachableCode) -> Manifest:
    """List the globals and class attributes that reached code reads, with one number for each."""
    reads = [read for key, read in code.reads.items() if key not in code.overwritten]
    values = {_piece(namespace["__name__"], name): namespace[name] for namespace, name, _ in reads}
    for cls in code.classes:
        names = code.mentioned & vars(cls).keys() if cls.__qualname__.isidentifier() else ()
        values.update({_piece(cls.__module__, f"{cls.__qualname__}.{name}"): vars(cls)[name] for name in names})
    pieces = [piece for piece, value in values.items() if not namespace_of(value) and "__" not in piece.name]
    pieces.sort(key=lambda piece: callable(values[piece]))
    return Manifest(frozenset(), {piece: frozenset([digest(values[piece])]) for piece in pieces[:_MOST_READS]})


def warn_of_stale_reads(parent: Manifest, is_the_one_to_tell: Callable[[], bool]) -> None:
    """In a child that has just loaded: name the globals that its code reads and that the parent has changed."""
    if is_the_one_to_tell():
        project = Project()
        values = {piece: value for piece, value in _globals(project) if piece in parent.checksums}
        own = Manifest(frozenset(project.modules), {piece: frozenset([digest(each)]) for piece, each in values.items()})
        listed = {piece: parent.checksums[piece] for piece in values}
        warn(Report(warnings=findings.named("stale-global", _differences(listed, own, values, project))))


def names_to_confirm(code: ReachableCode) -> list[tuple[str, str]]:
    """Return the globals of the project's modules that reached code needs, and that their import may not bind."""
    codes = [function.__code__ for function in code.functions]
    handled = set[str]().union(*(attribute_uses(each).written for each in codes), *map(_strings_and_stores, codes))
    found = []
    for namespace, name, _ in code.reads.values():
        module = namespace["__name__"]
        if module not in MAIN_NAMES and name not in handled and not name.startswith("__"):
            top = sources.code_of(namespace) or module_code(module)
            is_submodule = bool(namespace_of(namespace[name]))
            if top is not None and name not in top.co_names and ("*",) not in top.co_consts and not is_submodule:
                found.append((module, name))
    return found


def _strings_and_stores(code: types.CodeType) -> set[str]:
    """Return the names that code assigns as globals, or may test for with `hasattr` and its like."""
    return {*global_uses(code).written, *(const for const in code.co_consts if type(const) is str)}


def _differences(parent: Checksums, child: Manifest, values: Mapping[Piece, Any], project: Project) -> list[str]:
    """Compare a parent's state with a child's. `values` are this process's, whichever of the two that is."""
    found, assigned = [], None
    for piece, ours in parent.items():
        theirs = child.checksums.get(piece)
        if piece.module not in child.modules or (theirs is not None and ours <= theirs):  # a rank may have added more
            continue
        if piece.is_global and theirs is None and piece.module == "__main__" and "." not in piece.name:
            continue  # the guard's own variables are too many to list
        if piece.is_global and theirs is not None and not is_changed_in_place(values[piece], project):
            # A start time or a process id differs too, although only the import assigns it.
            assigned = project.assigned_names() if assigned is None else assigned
            if piece.name.rpartition(".")[2] not in assigned:
                continue
        found.append(str(piece))
    return found


def _piece(module: str, name: str) -> Piece:
    return Piece("__main__" if module in MAIN_NAMES else module, name, is_global=True)


def _globals(project: Project) -> Iterator[tuple[Piece, Any]]:
    for module, namespace in modules_to_send(project).items():
        for path, value in state_by_path(namespace, project).items():
            if not issubclass(type(value), types.ModuleType):
                yield _piece(module, path), value


def _settings(project: Project) -> Iterator[tuple[Piece, Any]]:
    for patch in libraries_beside(project.packages).patches(project):
        yield Piece("", f"{patch.module}.{patch.qualname}"), patch.value
    for name, call in settings.capture_torch().items():
        yield Piece("", name), str(call.args[-1])
    for name in random_streams.seeded():
        yield Piece("", name), None
    for name, logger in logs.configured_loggers().items():
        package = name.partition(".")[0]
        described = logs.describe(name, logger)
        is_default = not name and described == logs.Logger("", logging.WARNING, True, False, [])
        if package not in ("torch", "c10d") and not is_default and not logs.belongs_to_host(name, logger):
            module = max((each for each in (package, name) if each in project.libraries), key=len, default="")
            state = described._replace(handlers=set(map(str, described.handlers)))  # type: ignore[arg-type]
            yield Piece(module, f"logging.getLogger({name!r})" if name else "logging.root"), state
    for name, provider in providers.active().items():
        with contextlib.suppress(Exception):
            if not isinstance(state := provider.capture(), providers.Parts):
                yield Piece(provider.package or "", name), state
            elif state:
                yield Piece(provider.package or "", f"the state of {name}"), {k: call.args for k, call in state.items()}
