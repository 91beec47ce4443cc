"""What the project has entered in Python's own tables: those of abstract base classes, and `sys.modules`."""

from __future__ import annotations

import abc
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from spawnsafe._base.inspection import namespace_of
from spawnsafe._pickling.converter import Call
from spawnsafe._project import sources
from spawnsafe._project.bytecode import words_in
from spawnsafe._project.modules import Project
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import python_internals


def virtual_subclasses(project: Project, to_import: set[str]) -> Iterator[Call]:
    """Yield the calls that repeat each `register`: of the project's classes, or of two that its code names."""
    named = _words_beside({"register"}, (project.modules.get(name, {}) for name in to_import))
    for base in filter(None, (reference() for reference in _bases_with_registry(abc.get_cache_token()))):
        for cls in sorted(python_internals.virtual_subclasses(base), key=id):
            own = {each.__module__ for each in (base, cls) if project.owns(each)}
            if own - set(MAIN_NAMES) <= to_import if own else named >= {base.__name__, cls.__name__}:
                yield Call(abc.ABCMeta.register, base, cls)


@functools.lru_cache(maxsize=1)
def _bases_with_registry(token: object) -> list[weakref.ref[type]]:
    """Look through all classes. The token changes with each `register`, and only serves as the cache's key."""
    found: dict[int, type] = {}
    level: list[type] = [object]
    while level:
        below: list[list[type]] = list(map(type.__subclasses__, level))
        level = [cls for each in below for cls in each if id(cls) not in found]
        found.update(zip(map(id, level), level, strict=True))
    return [weakref.ref(cls) for cls in found.values() if python_internals.virtual_subclasses(cls)]


def module_entries(project: Project, receiver: ReceiverImports) -> Iterator[Call]:
    """Yield the calls that make the entries which no import would: of the project's modules, or named by its code."""
    named = _words_beside({"sys", "modules"}, project.modules.values())
    for name in sorted((project.modules.keys() | (named & sys.modules.keys())) - set(MAIN_NAMES)):
        module = sys.modules.get(name)
        if namespace_of(module).get("__name__") != name or (name in named and not receiver.can_import_module(name)):
            yield Call(_enter_module, name, module)


def _enter_module(name: str, module: Any) -> None:
    sys.modules[name] = module


def _words_beside(wanted: set[str], modules: Iterable[dict[str, Any]]) -> set[str]:
    """Return the names and strings in the code of those modules that have all the wanted ones."""
    words = map(words_in, filter(None, map(sources.code_of, modules)))
    return set[str]().union(*(each for each in words if wanted <= each))
