"""Runs code around the import of a module, whoever imports it and however."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from typing import Any

Around = Callable[[str, types.ModuleType], AbstractContextManager[None]]


class ImportHook:
    """A finder for `sys.meta_path`. Each of the named modules is executed inside `around(name, module)`."""

    def __init__(self, names: Collection[str], around: Around) -> None:
        self._names, self._around = names, around
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or name in self._asking:  # another hook may be asking us in turn
            return None
        self._asking.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _HookedLoader(name, spec.loader, self._around)  # type: ignore[assignment]
        return spec


class _HookedLoader:
    """A loader for one import. The module keeps its real loader."""

    def __init__(self, name: str, loader: Any, around: Around) -> None:
        self._name, self._loader, self._around = name, loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._around(self._name, module):
            self._loader.exec_module(module)
