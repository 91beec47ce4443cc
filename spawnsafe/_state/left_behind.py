"""Finds the state that a launch without `inherit` leaves in the parent, by comparing the parent with a child.

A child that has failed, or the process of a dry run, describes its state with checksums. State is left behind if the
parent has something that the child lacks. Only the project's source can tell a value that the parent has set from one
that differs in each process, such as a start time, or from one that the rank has changed.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import logging
import random
import re
import sys
import types
import warnings
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from spawnsafe._base.inspection import definer, instance_dict, slots
from spawnsafe._pickling.converter import Call
from spawnsafe._project.modules import ATOMS, CODE_TYPES, Project, source_of
from spawnsafe._state import fields, findings, logs, providers, settings
from spawnsafe._state.discovery import modules_to_send, state_of_class, state_of_module
from spawnsafe._state.libraries import Libraries, libraries_beside

_MOST_LEAVES, _MOST_ITEMS, _MOST_DEPTH, _MOST_BYTES = 2000, 300, 7, 4096
_NAMES_SHOWN = 8
_ASSIGNED = re.compile(r"\.(\w+)\s*[-+*/|]?=(?!=)|\bglobal ([\w, ]+)|setattr\([^\n]*?(\w+)['\"]")
# Libraries change these settings too, so they count only if the project's source has the call.
_NEEDS_CALL = {
    "sys.setrecursionlimit": r"setrecursionlimit\(",
    "warnings.filters": r"(filterwarnings|simplefilter)\(",
    "random.seed": settings.SEEDS_PYTHON,
}
_UNKNOWN: Any = object()


class Piece(NamedTuple):
    """The name of a piece of state. `module` is what a child must have imported in order to have it."""

    module: str
    name: str
    is_global: bool = False  # or an attribute of one of the project's classes


class ChildState(NamedTuple):
    """A child's state, without its values. With no modules, nothing is known but whether it imports the script."""

    imports_script: bool
    modules: frozenset[str] = frozenset()
    checksums: Mapping[Piece, set[int]] = types.MappingProxyType({})

    def left_behind(self) -> list[str]:
        """Return the names of what this process has and the child lacks."""
        project = Project()
        libraries, comparison = libraries_beside(project.packages), _Comparison(project, self)
        return [
            f"{piece.module}.{piece.name}" if piece.is_global else piece.name
            for piece, value in _pieces(project, libraries)
            if self.imports_script or piece.module != "__main__"  # or the code that is sent brings its globals
            if comparison.is_left_behind(piece, value, libraries)
        ]

    def failure_notes(self) -> list[str]:
        """Return the note for the error of a rank that has failed."""
        with contextlib.suppress(Exception):  # nothing may hide the rank's own error
            if found := self.left_behind():
                more = f" and {len(found) - _NAMES_SHOWN} more" * (len(found) > _NAMES_SHOWN)
                return [
                    f"The rank did not have what the parent has set in {', '.join(found[:_NAMES_SHOWN])}{more}.\n"
                    f"If it needs that, launch with {findings.SWITCH}."
                ]
        return []


def describe(imports_script: bool) -> ChildState:
    """Runs in a child."""
    project = Project()
    libraries = libraries_beside(project.packages)
    checksums = {piece: _checksums(value, libraries) for piece, value in _pieces(project, libraries)}
    return ChildState(imports_script, frozenset({"", *project.libraries, *project.modules}), checksums)


class _Comparison:
    def __init__(self, project: Project, child: ChildState) -> None:
        self._project, self._child = project, child
        self._source = project.source()
        self._assigned = {
            name for found in _ASSIGNED.findall(self._source) for name in re.split(r"\W+", "".join(found))
        }
        self._literals: dict[str, dict[str, Any]] = {}
        self._changed_settings = {*settings.changed_numeric_settings(), *settings.seeded_streams()}

    def is_left_behind(self, piece: Piece, value: Any, libraries: Libraries) -> bool:
        if piece.name in _NEEDS_CALL and not re.search(_NEEDS_CALL[piece.name], self._source):
            return False
        is_assigned = piece.name.rpartition(".")[2] in self._assigned
        if piece.module not in self._child.modules:
            if not piece.is_global:
                return piece.name in self._changed_settings and not self._child.imports_script
            literal = self._literal(piece)
            return is_assigned and type(literal) in ATOMS and not _is_equal(value, literal)
        theirs = self._child.checksums.get(piece)
        if theirs is not None and _checksums(value, libraries) <= theirs:
            return False
        if not piece.is_global:
            return piece.name not in settings.torch_names() or piece.name in self._changed_settings
        if theirs is None:  # the script's own additions travel anyway, if the ranks' code reads them
            owner = piece._replace(name=piece.name.rpartition(".")[0])
            return owner in self._child.checksums if owner.name else piece.module != "__main__"
        if (literal := self._literal(piece)) is not _UNKNOWN:
            return not _is_equal(value, literal)
        is_immutable = definer(type(value), "__hash__") and type(value).__hash__ is not None
        return not is_immutable or is_assigned or f"={piece.name}" in self._literals[piece.module]

    def _literal(self, piece: Piece) -> Any:
        if piece.module not in self._literals:
            self._literals[piece.module] = {}
            with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source_of(self._project.modules[piece.module]))
                self._literals[piece.module].update(_literals(tree.body, ""))
        return self._literals[piece.module].get(piece.name, _UNKNOWN)


def _literals(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the value that each statement gives to a name, and "=name" where it is assigned inside a block."""
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from _literals(statement.body, f"{prefix}{statement.name}.")
        elif not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            value = _UNKNOWN
            if is_assignment := isinstance(statement, ast.Assign | ast.AnnAssign):
                with contextlib.suppress(ValueError, TypeError):
                    value = ast.literal_eval(vars(statement)["value"])
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield prefix + node.id, value
                    if not is_assignment:
                        yield f"={prefix}{node.id}", None
            for target in getattr(statement, "targets", ()) if is_assignment else ():
                yield from _unpacked(target, value, prefix)


def _unpacked(target: ast.expr, value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each name in an assignment such as `a, b = 1, 2`, with its own part of the value."""
    if isinstance(target, ast.Tuple | ast.List):
        fits = type(value) in (tuple, list) and len(value) == len(target.elts)
        for index, part in enumerate(target.elts):
            yield from _unpacked(part, value[index] if fits else _UNKNOWN, prefix)
    elif isinstance(target, ast.Starred):
        yield from _unpacked(target.value, _UNKNOWN, prefix)
    elif isinstance(target, ast.Name):
        yield prefix + target.id, value


def _is_equal(value: Any, literal: Any) -> bool:
    try:
        return type(value) is type(literal) and bool(value == literal)
    except Exception:  # a container that now holds an array
        return False


def _pieces(project: Project, libraries: Libraries) -> Iterator[tuple[Piece, Any]]:
    patches = libraries.patches(project)
    for module, namespace in modules_to_send(project).items():
        for name, value in state_of_module(namespace).items():
            if not issubclass(type(value), types.ModuleType):
                yield Piece(module, name, True), value
            if issubclass(type(value), type) and (value.__module__, value.__qualname__) == (
                namespace["__name__"],
                name,
            ):
                for key, attribute in state_of_class(value, project).items():
                    yield Piece(module, f"{name}.{key}", True), attribute
    for patch in patches:
        yield Piece("", f"{patch.module}.{patch.qualname}"), patch.value
    yield Piece("", "sys.setrecursionlimit"), sys.getrecursionlimit()
    yield Piece("", "warnings.filters"), set(map(str, warnings.filters))
    for name, (_, value) in settings.capture_torch().items():
        yield Piece("", name), str(value)
    yield Piece("", "random.seed"), random.getstate()[1][:2]
    for name in settings.seeded_streams():
        yield Piece("", name), sys.modules["torch"].initial_seed() if name == "torch.manual_seed" else None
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


def _checksums(root: Any, libraries: Libraries) -> set[int]:
    """Return a checksum for each simple value inside an object, with its path. A large object is only sampled."""
    found: set[int] = set()
    pending, seen = collections.deque([("", root, 0)]), set[int]()
    while pending and len(found) < _MOST_LEAVES:
        path, value, depth = pending.popleft()
        with contextlib.suppress(Exception):
            leaves, inner = _contents(value)
            found.update(zlib.crc32(f"{path}:{leaf}".encode(errors="replace")) for leaf in leaves)
            if inner and depth < _MOST_DEPTH and id(value) not in seen and not libraries.names_of(value):
                seen.add(id(value))
                pending.extend((f"{path}/{key}", each, depth + 1) for key, each in inner)
    return found


def _contents(value: Any) -> tuple[list[object], list[tuple[object, Any]]]:
    """Return what describes an object itself, and the objects inside it with their keys."""
    cls = type(value)
    if cls in ATOMS:
        return [value[:_MOST_BYTES] if cls in (str, bytes) else value], []
    if cls in CODE_TYPES or issubclass(cls, type):
        # Without the bytecode, which pytest rewrites in the parent alone.
        return [[layer[:2] if type(layer) is tuple else layer for layer in fields.describe_layers(value)]], []
    if issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())):
        # Its values may be random or on a device, so count the changes in place. A rank adds its own.
        return [value.shape, value.dtype, *range(min(value._version, _MOST_ITEMS) + 1)], []
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return [value.shape, b"" if value.dtype.hasobject else value.flat[:_MOST_ITEMS].tobytes()], []
    if issubclass(cls, types.ModuleType | logging.Logger):
        return [cls.__qualname__], []
    if cls is Call:
        return [], list(enumerate(value.args))
    if cls.__module__.startswith(("torch", "pathlib")) and definer(cls, "__hash__"):  # a dtype, a device or a path
        return [str(value)], []
    inner: list[tuple[object, Any]] = [*islice(instance_dict(value).items(), _MOST_ITEMS), *slots(value).items()]
    for base in (dict, list, tuple, set, frozenset, collections.deque):
        if issubclass(cls, base):
            size = base.__len__(value)
            if base is dict:
                items = islice(dict.items(value), _MOST_ITEMS)
                inner += [(key if type(key) in ATOMS else getattr(key, "__name__", ""), each) for key, each in items]
            elif base in (set, frozenset):
                inner += [("", each) for each in value] if size <= _MOST_ITEMS else []
            else:
                inner += enumerate(islice(base.__iter__(value), _MOST_ITEMS))
            return [cls.__qualname__, max(size, _MOST_ITEMS)], inner
    return [cls.__qualname__], inner
