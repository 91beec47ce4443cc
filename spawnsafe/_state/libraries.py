"""Finds where installed libraries hold the project's functions and classes, and which objects are a library's own.

With large frameworks loaded there are over ten thousand modules and classes to look through. The first search reads
them all, and later ones read only those that have changed.
"""

from __future__ import annotations

import builtins
import enum
import functools
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project import sources
from spawnsafe._project.functions import CODE_TYPES, layers_of
from spawnsafe._project.module_tops import assigned_through_globals
from spawnsafe._project.modules import ATOMS, Project, is_dunder
from spawnsafe._upstream import python_internals

_CONSTANT = frozenset({*ATOMS, *CODE_TYPES, types.BuiltinFunctionType})
_NEVER_STATE = frozenset(
    {*ATOMS, tuple, frozenset, types.BuiltinFunctionType, types.ModuleType, types.GetSetDescriptorType}
)


class Patch(NamedTuple):
    """An attribute of a library's module or class that the project has set."""

    module: str
    owner: type | None
    name: str
    value: Any

    @property
    def qualname(self) -> str:
        return f"{self.owner.__qualname__}.{self.name}" if self.owner else self.name


@dataclass(slots=True)
class _Scope:
    """A library's module, or one of its classes."""

    module: str
    owner: type | None
    globals: dict[str, Any]
    namespace: dict[str, Any]
    # A number that changes when one of the values is replaced, as of the latest search, and what that has found.
    version: int | None = None
    patched: Sequence[str] = ()


class Libraries:
    """An index of the libraries' modules and classes, which lasts from one launch to the next."""

    def __init__(self) -> None:
        self._scopes: list[_Scope] = []
        self._known: set[int] = set()
        self._modules: object = None
        self._globals: dict[int, dict[tuple[str, str], None]] = {}  # by the id of the object that they have held
        self._lock = threading.Lock()
        # The classes of the objects that libraries hold as globals.
        self.types: set[type] = set()

    def patches(self, project: Project) -> list[Patch]:
        """Bring the search up to date, and return what the project has put into libraries."""
        with self._lock:
            if self._modules is not project.libraries:
                self._modules = project.libraries
                for name, namespace in project.libraries.items():
                    if name.partition(".")[0] != "spawnsafe" and namespace.get("__name__") == name:
                        self._add(_Scope(name, None, namespace, namespace))
            for scope in self._scopes:  # which grow, as a module's search adds its classes
                if scope.version != (version := sum(map(id, scope.namespace.values()))):
                    scope.version, scope.patched = version, list(self._search(scope, project))
            found = [
                Patch(scope.module, scope.owner, name, scope.namespace.get(name))
                for scope in self._scopes
                for name in scope.patched
                if project.libraries.get(scope.module) is scope.globals
            ]
        return list({patch[:3]: patch for patch in [*found, *_assigned_by_name(project)]}.values())

    def names_of(self, value: object) -> list[tuple[str, str]]:
        """Return the module and name of each library global that holds this object."""
        names = list(self._globals.get(id(value), ()))
        return [(module, name) for module, name in names if namespace_of(sys.modules.get(module)).get(name) is value]

    def _add(self, scope: _Scope) -> None:
        if id(scope.namespace) not in self._known:
            self._known.add(id(scope.namespace))
            self._scopes.append(scope)

    def _search(self, scope: _Scope, project: Project) -> Iterator[str]:
        """Yield the names in a scope that hold the project's code, and record its classes and other objects."""
        module, owner, home = scope.module, scope.owner, scope.globals
        for name, value in list(scope.namespace.items()):
            cls = type(value)
            if cls in _NEVER_STATE or (cls is types.FunctionType and value.__globals__ is home):
                continue
            is_class = issubclass(cls, type)
            is_code = cls in CODE_TYPES
            wraps_own = is_code and hasattr(value, "__wrapped__") and any(map(project.owns, layers_of(value)))
            if wraps_own or ((is_code or callable(value)) and project.owns(value if is_class or is_code else cls)):
                yield name
            elif is_class:
                if owner is None and _can_be_patched(value, module):
                    self._add(_Scope(module, value, home, python_internals.viewed_mapping(vars(value))))
            elif owner is None and not is_code and not is_dunder(name) and module != "builtins":
                self._globals.setdefault(id(value), {})[module, name] = None
                self.types.add(cls)


def _assigned_by_name(project: Project) -> Iterator[Patch]:
    """Yield the libraries' public globals and class attributes that the project assigns by name, as in `np.int = int`.

    Only constants and code are taken, whoever wrote it, and new builtins. Other values may belong to this process.
    """
    for own in project.modules.values():
        for first, *parts, name in sorted(assigned_through_globals(code)) if (code := sources.code_of(own)) else ():
            found = own.get(first, sys.modules.get(first))
            for part in parts:
                found = namespace_of(found).get(part)
            owner = found if issubclass(type(found), type) else None
            namespace = vars(owner) if owner else namespace_of(found)
            module, cls = namespace.get("__module__" if owner else "__name__", ""), type(namespace.get(name))
            is_public = name in namespace and (name[0] != "_" or is_dunder(name)) and module in project.libraries
            if is_public and (cls in _CONSTANT or issubclass(cls, type | enum.Enum) or found is builtins):
                yield Patch(module, owner, name, namespace[name])


@functools.cache
def libraries_beside(packages: frozenset[str]) -> Libraries:
    """Return the search for a project that includes these installed packages."""
    return Libraries()


def _can_be_patched(cls: type, module: str) -> bool:
    mutable = cls.__flags__ & python_internals.HEAP_TYPE and not cls.__flags__ & python_internals.IMMUTABLE_TYPE
    return bool(mutable) and vars(cls).get("__module__") == module
