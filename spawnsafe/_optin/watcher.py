"""Calls a function when a module has been imported, whoever imports it and however."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from typing import Any


class ImportWatcher:
    def __init__(self, names: Collection[str], hook: Callable[[str, types.ModuleType], None]) -> None:
        self._names, self._hook = names, hook
        self._asking: set[str] = set()

    def catch_up(self) -> None:
        for name in self._names:
            if sys.modules.get(name) is not None:
                self._hook(name, sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or name in self._asking:  # another watcher may be asking us in turn
            return None
        self._asking.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenHook(spec.loader, functools.partial(self._hook, name))  # type: ignore[assignment]
        return spec


class _ThenHook:
    """A loader for one import. The module keeps its real one."""

    def __init__(self, loader: Any, hook: Callable[[types.ModuleType], None]) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
