"""Sorts the loaded modules into the project's and the libraries'."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project.origin import is_project
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import mp_internals, python_internals

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_INNER_FUNCTION = {
    classmethod: "__func__",
    staticmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools.partialmethod: "func",
    functools.cached_property: "func",
}
CODE_TYPES = frozenset({types.FunctionType, python_internals.lru_cache_type(), *_INNER_FUNCTION})


class Project:
    """The globals of the modules that are loaded now, sorted into the project's and the libraries'."""

    def __init__(self, packages: frozenset[str] = frozenset()) -> None:
        self.packages = packages
        own, self.libraries, _ = _sort_modules(packages, python_internals.DictVersions([sys.modules]).read())
        self.modules = dict(own)
        if is_project(main := mp_internals.script_globals(), packages):
            self.modules["__main__"] = main

    def owns(self, value: Any) -> bool:
        """Whether the project wrote this class or function, or the function inside this method or partial."""
        if issubclass(type(value), type):
            module = _text(vars(value).get("__module__"))
            return ("__main__" if module in MAIN_NAMES else module) in self.modules
        value = unwrap_descriptor(value)
        if type(value) is python_internals.lru_cache_type():
            value = vars(value).get("__wrapped__")
        return type(value) is types.FunctionType and is_project(value.__globals__, self.packages)

    def source(self) -> str:
        """Return the text of all the project's modules and notebook cells."""
        cells = self.modules.get("__main__", {}).get("_ih")
        return "\n".join([*map(source_of, self.modules.values()), *(cells if type(cells) is list else ())])


def source_of(namespace: Mapping[str, Any]) -> str:
    try:
        with open(_text(namespace.get("__file__")), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def is_dunder(name: object) -> bool:
    return not isinstance(name, str) or name[:2] == "__" == name[-2:]


def unwrap_descriptor(value: Any) -> Any:
    """Return the function inside a method, a property or a partial. Any other value is returned as it is."""
    while type(value) in _INNER_FUNCTION:
        value = getattr(value, _INNER_FUNCTION[type(value)])
    return value


def _text(value: object) -> str:
    return value if type(value) is str else ""


@functools.lru_cache(maxsize=1)
def _sort_modules(packages: frozenset[str], version: bytes) -> tuple[dict[str, Any], dict[str, Any], object]:
    """Return the globals of the project's modules and of the others. `version` only serves as the cache's key.

    It may be made of the modules' ids, so the result also holds the modules, which keeps those ids from being reused.
    """
    own: dict[str, Any] = {}
    libraries: dict[str, Any] = {}
    modules = dict(sys.modules)
    for name, module in modules.items():
        if name not in MAIN_NAMES and (namespace := namespace_of(module)):
            is_python = _text(namespace.get("__file__")).endswith((".py", ".pyc", ".pyw"))
            (own if is_python and is_project(name, packages) else libraries)[name] = namespace
    return own, libraries, modules
