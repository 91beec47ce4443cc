"""What the receiving process can find by name."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from spawnsafe._base.inspection import namespace_of
from spawnsafe._project.functions import functions_in
from spawnsafe._project.main_guard import Guard
from spawnsafe._project.main_script import Script
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import mp_internals


class ReceiverImports:
    """Says which functions, classes and modules can go by name. `script` is set if the receiver imports it.

    A `trusting` sender takes any module here to be there too, as plain pickle does. With `trusts_main`
    that also holds for everything in `__main__`.
    """

    def __init__(self, script: Script | None, trusting: bool = False, trusts_main: bool = False) -> None:
        self.script, self.trusting, self.trusts_main = script, trusting, trusts_main
        self.modules: dict[str, bool] = {}
        # The globals, by module and name, that a child with torch's start must find after its import.
        self.names_to_confirm: list[tuple[str, str]] = []
        # The script's globals that `inherit` has brought, which a task need not bring again.
        self.inherited: frozenset[str] | None = None
        self._inherited_by_earlier: frozenset[str] | None = None
        # For a pool's worker with torch's start: gives the step that makes it fetch the parent's state.
        self.state_step: Callable[[ReceiverImports], Any] | None = None
        self.has_earlier = False  # whether another child already reads the same queue
        # For a pool's tasks: the globals that the receiver lacks, by the ids of the code that reads them.
        self.missing_globals: dict[object, tuple[list[str], object]] = {}

    @classmethod
    def with_all_names(cls) -> ReceiverImports:
        """Describe a receiver that has every name that this process has, as plain pickle assumes."""
        return cls(None, trusting=True, trusts_main=True)

    def inherit(self, names: Iterable[str]) -> None:
        """Note globals that the parent's state brings."""
        self.inherited = frozenset(names).union(self.inherited or ())
        if self._inherited_by_earlier is not None:
            self.inherited &= self._inherited_by_earlier

    def reads_beside(self, earlier: ReceiverImports | None) -> None:
        """Allow for an earlier reader of the same queue, which lacks the globals that were defined after its start."""
        if earlier is not None and earlier is not self:
            self.has_earlier, self.state_step, self._inherited_by_earlier = True, earlier.state_step, earlier.inherited

    def doubts(self) -> tuple[object, ...]:
        """Return what only a child's import can settle: whether the script is guarded, and whether it binds names."""
        script = self.script
        return *([script.path] if script and script.guard is Guard.DOUBTFUL else []), *self.names_to_confirm

    def script_import(self) -> dict[str, str]:
        """Return what makes `multiprocessing.spawn.prepare` import the script, if the receiver is to have it."""
        if self.script is None:
            return {}
        module, path = self.script.module, self.script.path
        return {mp_internals.MAIN_FROM_NAME: module} if module else {mp_internals.MAIN_FROM_PATH: path}

    def can_import_module(self, name: str) -> bool:
        """Return whether importing the name there gives the module that has it here."""
        if name in MAIN_NAMES:
            return self.trusts_main or self.script is not None
        if is_registered_by_value(name) and (self.trusts_main or not self.trusting):  # the last resort ignores that
            return False
        if name not in self.modules:
            self.modules[name] = name in sys.modules and (self.trusting or self._is_findable(name))
        return self.modules[name]

    def module_of(self, namespace: dict[str, Any]) -> str | None:
        """Return the name under which the receiver imports these globals, if it can."""
        name = namespace.get("__name__")
        return name if isinstance(name, str) and is_current(namespace) and self.can_import_module(name) else None

    def can_import(self, thing: Any) -> bool:
        """Return whether a function or class, looked up there by its name, is this very thing."""
        if not resolves(thing):
            return False
        if thing.__module__ in MAIN_NAMES and not self.trusts_main:
            top_name = thing.__qualname__.partition(".")[0]
            return self.script is not None and self.script.binds(top_name) and not self.is_guarded(thing)
        # A function of the script may have taken a library's name.
        return self.can_import_module(thing.__module__) and (self.trusts_main or not _is_from_script(thing))

    def is_guarded(self, thing: Any) -> bool:
        """Return whether the script defines it where an import does not reach."""
        script = self.script
        if script is None or thing.__module__ not in MAIN_NAMES:
            return False
        codes = [function.__code__ for function in functions_in(thing) if _is_from_script(function)]
        if not isinstance(thing, type):
            return any(map(script.is_guarded, codes))
        # A top-level class may have had a method patched in, and a guarded one may have none to judge by.
        written = [code for code in codes if not code.co_filename.startswith("<")]
        return thing.__qualname__.partition(".")[0] in script.under_guard and all(map(script.is_guarded, written))

    def global_name(self, value: object) -> tuple[str, str] | None:
        """Return the module and name of a global that is this object, and that an import binds."""
        for module_name, module in list(sys.modules.items()):
            for name, candidate in list(namespace_of(module).items()):
                if candidate is value and self.binds_once(module_name, name):
                    return module_name, name
        return None

    def binds_once(self, module_name: str, name: str) -> bool:
        if module_name not in MAIN_NAMES:
            return self.can_import_module(module_name) and name in getattr(module_code(module_name), "co_names", ())
        script = self.script
        return script is not None and script.binds(name) and name not in {*script.under_guard, *script.setters}

    def _is_findable(self, name: str) -> bool:
        file = namespace_of(sys.modules[name]).get("__file__")
        if isinstance(file, str) and not file.endswith(".py"):
            return True  # native code cannot go by value, so its name is the only chance
        if name == "collections.abc":  # in Python 3.13.0 its file puts another module in its place
            return True
        parent = name.rpartition(".")[0]
        if parent and not self.can_import_module(parent):
            return False
        spec = _find_spec(name, getattr(sys.modules[parent], "__path__", ()) if parent else None)
        if spec is None or spec.origin is None:
            # A package may make submodules while it is imported; those have no file.
            return file is None and (bool(parent) or spec is not None)
        if file in (None, spec.origin) or not spec.has_location:
            return True
        return os.path.realpath(spec.origin) == os.path.realpath(str(file))


def _is_from_script(thing: Any) -> bool:
    return type(thing) is types.FunctionType and thing.__globals__.get("__name__") in MAIN_NAMES


def _find_spec(name: str, path: Any) -> importlib.machinery.ModuleSpec | None:
    # importlib.util.find_spec would answer from sys.modules, which is what a fresh process lacks.
    for finder in sys.meta_path:
        spec = finder.find_spec(name, path) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None


def module_code(name: str) -> types.CodeType | None:
    """Return the code that a fresh process would run for a module, without what an import hook has added here."""
    try:
        return importlib.machinery.SourceFileLoader(name, namespace_of(sys.modules[name])["__file__"]).get_code(name)
    except Exception:
        return None


def is_current(namespace: dict[str, Any]) -> bool:
    """Return whether these are the globals of the module that `sys.modules` has under their name."""
    name = namespace.get("__name__")
    if name in MAIN_NAMES:
        return namespace is mp_internals.script_globals() or namespace is vars(sys.modules["__main__"])
    module = sys.modules.get(name) if isinstance(name, str) else None
    # A module may put a stand-in for itself in sys.modules, and then its functions keep the original.
    return namespace is namespace_of(module)


def resolves(thing: Any) -> bool:
    """Return whether plain pickle would send it by name."""
    try:
        return look_up(thing.__module__, thing.__qualname__) is thing
    except Exception:
        return False


def look_up(module: str, qualname: str) -> Any:
    """Return what a loaded module has under a dotted name, or None."""
    try:
        return functools.reduce(getattr, qualname.split("."), sys.modules[module])
    except Exception:
        return None


def is_registered_by_value(module: str) -> bool:
    """Return whether `cloudpickle.register_pickle_by_value` was given this module, or a package above it."""
    registry = getattr(sys.modules.get("cloudpickle"), "list_registry_pickle_by_value", set)
    return any(module == name or module.startswith(f"{name}.") for name in registry())
