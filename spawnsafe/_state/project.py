"""Tells the project's own code from installed libraries, and finds where the two hold each other's objects."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from spawnsafe._options import NEVER_INHERITED
from spawnsafe._pickling.inspection import namespace_of
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import mp_internals, python_internals

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Start-up files and debuggers, which may lie outside site-packages.
_TOOLS = ("sitecustomize", "usercustomize", "_spawnsafe_startup", "pydev", "_pydev", "debugpy")
_INNER_FUNCTION = {
    classmethod: "__func__",
    staticmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools.partialmethod: "func",
    functools.cached_property: "func",
}
_CODE = frozenset({types.FunctionType, python_internals.lru_cache_type(), *_INNER_FUNCTION})
_NOT_STATE = frozenset({*ATOMS, tuple, frozenset, types.BuiltinFunctionType, types.ModuleType})


class Patch(NamedTuple):
    """An attribute of a library's module or class that holds a function or class of the project."""

    module: str
    owner: type | None
    name: str
    value: Any

    @property
    def qualname(self) -> str:
        return f"{self.owner.__qualname__}.{self.name}" if self.owner else self.name


class Libraries(NamedTuple):
    patches: list[Patch]
    # The module and name of each library global that holds state, by the object's id.
    objects: dict[int, list[tuple[str, str]]]


class Project:
    """The modules that are loaded now, sorted into the project's and the libraries'."""

    def __init__(self, packages: frozenset[str] = frozenset()) -> None:
        self.packages = packages
        self.modules: dict[str, dict[str, Any]] = {}
        self.libraries: dict[str, dict[str, Any]] = {}
        for name, module in list(sys.modules.items()):
            if name not in MAIN_NAMES and (namespace := namespace_of(module)):
                own = _is_own(name, _text(namespace.get("__file__")), packages)
                (self.modules if own else self.libraries)[name] = namespace
        if is_own_globals(main := mp_internals.script_globals(), packages):
            self.modules["__main__"] = main

    def owns(self, value: Any) -> bool:
        """Whether the project wrote this class or function, or the function inside this method or partial."""
        if issubclass(type(value), type):
            module = _text(vars(value).get("__module__"))
            return ("__main__" if module in MAIN_NAMES else module) in self.modules
        value = unwrap_descriptor(value)
        if type(value) is python_internals.lru_cache_type():
            value = value.__wrapped__
        return type(value) is types.FunctionType and is_own_globals(value.__globals__, self.packages)

    def scan_libraries(self) -> Libraries:
        """Look through the libraries' modules and classes. Only those that changed since the last scan take long."""
        found = Libraries([], {})
        for module, namespace in self.libraries.items():
            if module.partition(".")[0] == "spawnsafe" or namespace.get("__name__") != module:
                continue
            summary = self._summary(module, "", namespace)
            found.patches.extend(self._patches(module, None, namespace, summary))
            for name in summary.objects:
                found.objects.setdefault(id(namespace.get(name)), []).append((module, name))
            for name in summary.classes:
                if isinstance(cls := namespace.get(name), type):
                    attributes = vars(cls)
                    if (inner := self._summary(module, name, attributes)).patched:
                        found.patches.extend(self._patches(module, cls, attributes, inner))
        return found

    def _patches(self, module: str, owner: type | None, names: Mapping[str, Any], summary: _Summary) -> Iterator[Patch]:
        return (Patch(module, owner, name, names[name]) for name in summary.patched if self.owns(names.get(name)))

    def _summary(self, module: str, class_name: str, namespace: Mapping[str, Any]) -> _Summary:
        fingerprint = sum(map(id, namespace.values()), hash(self.packages))
        summary = _summaries.get((module, class_name))
        if summary is None or summary.fingerprint != fingerprint:
            summary = _summaries[module, class_name] = _Summary(fingerprint, [], [], [])
            home = self.libraries[module]
            for name, value in list(namespace.items()):
                cls = type(value)
                if cls in _NOT_STATE or (cls is types.FunctionType and value.__globals__ is home):
                    continue
                if cls not in _CODE and not issubclass(cls, type):
                    if not class_name and not is_dunder(name):
                        summary.objects.append(name)
                elif self.owns(value):
                    summary.patched.append(name)
                elif issubclass(cls, type) and _is_defined_as(value, module, name):
                    summary.classes.append(name)
        return summary


class _Summary(NamedTuple):
    """The names in a library's module or class that are worth a look. It holds no values, so it keeps none alive."""

    fingerprint: int
    patched: list[str]
    classes: list[str]
    objects: list[str]


_summaries: dict[tuple[str, str], _Summary] = {}


def is_own_globals(namespace: Mapping[str, Any], packages: frozenset[str] = frozenset()) -> bool:
    """Whether these are the globals of the script, of a notebook or of one of the project's modules."""
    name, file = _text(namespace.get("__name__")), _text(namespace.get("__file__"))
    if name in MAIN_NAMES:
        return not file or _is_own(getattr(namespace.get("__spec__"), "name", name), file, packages)
    return _is_own(name, file, packages)


def is_dunder(name: object) -> bool:
    return not isinstance(name, str) or name[:2] == "__" == name[-2:]


def unwrap_descriptor(value: Any) -> Any:
    """Return the function inside a method, a property or a partial. Any other value is returned as it is."""
    while type(value) in _INNER_FUNCTION:
        value = getattr(value, _INNER_FUNCTION[type(value)])
    return value


def _is_defined_as(cls: type, module: str, name: str) -> bool:
    mutable = cls.__flags__ & python_internals.HEAP_TYPE and not cls.__flags__ & python_internals.IMMUTABLE_TYPE
    return bool(mutable) and vars(cls).get("__module__") == module and cls.__qualname__ == name


def _text(value: object) -> str:
    return value if type(value) is str else ""


@functools.cache
def _is_own(module: str, file: str, packages: frozenset[str]) -> bool:
    top = module.partition(".")[0]
    if not file.endswith((".py", ".pyc", ".pyw")) and module not in MAIN_NAMES:
        return False
    if top in NEVER_INHERITED or top.startswith(_TOOLS):
        return False
    if any(module == package or module.startswith(f"{package}.") for package in packages):
        return True
    return "site-packages" not in file and "dist-packages" not in file and not file.startswith(_standard_library())


@functools.cache
def _standard_library() -> tuple[str, ...]:
    folders = {os.path.dirname(os.__file__), os.path.dirname(functools.__file__), sysconfig.get_path("stdlib")}
    return tuple(os.path.join(folder, "") for folder in folders)
