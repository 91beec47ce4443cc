"""Finds the project's modules that an import statement of the script is sure to import."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Iterable

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project import sources
from spawnsafe._project.module_tops import imports_at_top
from spawnsafe._upstream import mp_internals


@functools.lru_cache(maxsize=64)
def closure(imports: frozenset[str], modules: frozenset[str]) -> frozenset[str]:
    """Return those of the `modules` that these imports of the script's lead to."""
    found, pending = {"__main__"}, _absolute(imports, mp_internals.script_globals().get("__package__"))
    while pending:
        if name := pending.pop():
            pending.append(name.rpartition(".")[0])
        if name in modules and name not in found:
            found.add(name)
            if code := sources.code_of(namespace := namespace_of(sys.modules.get(name))):
                pending += _absolute(imports_at_top(code), namespace.get("__package__"))
    return frozenset(found)


def _absolute(names: Iterable[str], package: str | None) -> list[str]:
    depth = package.count(".") + 1 if package else 0
    return [importlib.util.resolve_name(name, package) for name in names if len(name) - len(name.lstrip(".")) <= depth]
