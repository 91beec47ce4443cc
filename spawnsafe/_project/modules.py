"""The loaded modules: which are the project's and which the libraries', and waiting for one to be imported."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from spawnsafe._base.import_hooks import ImportHook
from spawnsafe._base.inspection import names_in, namespace_of
from spawnsafe._project import main_script
from spawnsafe._project.bytecode import attribute_uses
from spawnsafe._project.functions import unwrap_descriptor
from spawnsafe._project.origin import is_project
from spawnsafe._project.receiver_imports import module_code
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import mp_internals, python_internals

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Project:
    """The globals of the modules that are loaded now, sorted into the project's and the libraries'."""

    def __init__(self, packages: frozenset[str] = frozenset()) -> None:
        self.packages = packages
        own, self.libraries, _ = _sort_modules(packages, sum(map(id, list(sys.modules.values()))))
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

    def assigned_names(self, except_by: Container[str] = ()) -> set[str]:
        """Return the names that the project may assign after its import, other than in the named functions."""
        names = set(script.under_guard) if (script := main_script.current()) else set()
        for module, namespace in self.modules.items():
            if (code := module_code(module)) is None:
                continue
            names |= attribute_uses(code).written
            names.update(*self.modules.values() if "setattr" in names_in(code) else ())
            setters = main_script.setters_in(namespace) if python_internals.global_uses(code).written else {}
            names.update(name for name, functions in setters.items() if any(f not in except_by for f in functions))
        return names


def when_imported(names: Iterable[str], action: Callable[[str], object]) -> Callable[[], None]:
    """Call `action(name)` for each module, now or once it is imported. Return the function that ends the wait."""
    waiting = set(names)

    @contextlib.contextmanager
    def then_act(name: str, module: types.ModuleType) -> Iterator[None]:
        yield
        waiting.discard(name)
        action(name)

    for name in waiting & sys.modules.keys():
        waiting.discard(name)
        action(name)
    hook = ImportHook(waiting, then_act)
    if waiting:
        sys.meta_path.insert(0, hook)
    return lambda: sys.meta_path.remove(hook) if hook in sys.meta_path else None


def is_dunder(name: object) -> bool:
    return not isinstance(name, str) or name[:2] == "__" == name[-2:]


def _text(value: object) -> str:
    return value if type(value) is str else ""


@functools.lru_cache(maxsize=1)
def _sort_modules(packages: frozenset[str], version: int) -> tuple[dict[str, Any], dict[str, Any], object]:
    """Return the globals of the project's modules and of the others. `version` only serves as the cache's key.

    It is made of the modules' ids, so the result also holds the modules, which keeps those ids from being reused.
    """
    own: dict[str, Any] = {}
    libraries: dict[str, Any] = {}
    modules = dict(sys.modules)
    for name, module in modules.items():
        if name not in MAIN_NAMES and (namespace := namespace_of(module)):
            is_python = _text(namespace.get("__file__")).endswith((".py", ".pyc", ".pyw"))
            (own if is_python and is_project(name, packages) else libraries)[name] = namespace
    return own, libraries, modules
