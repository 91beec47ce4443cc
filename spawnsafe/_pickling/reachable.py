"""Finds the functions of the main script that a receiver may run, given what is sent to it."""

from __future__ import annotations

import collections
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.inspection import globals_read, names_in, namespace_of
from spawnsafe._project.main_script import Script
from spawnsafe._project.origin import is_project
from spawnsafe._project.receiver_imports import module_code
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream.python_internals import global_uses

# How many objects to look through, in a top-level value such as a registry, for functions of the script.
_SEARCH_LIMIT = 2000
# Code that uses one of these may call a method without spelling its name.
_DYNAMIC_LOOKUPS = frozenset({"getattr", "getmembers", "eval", "exec"})
# Special methods that code which only has an instance does not usually run.
_CONSTRUCTORS = frozenset({"__init__", "__post_init__"})
_FOR_THE_SENDER = frozenset({"__del__", "__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__"})


class ReachableCode:
    """A search that follows global names from function to function.

    A method counts as reached once reached code mentions its name. Until then it waits in `unnamed_methods`.
    """

    def __init__(self, script: Script | None) -> None:
        self.script = script
        self.function_names: set[str] = set()
        # The globals to which a reached function gives a value without reading the old one first.
        self.overwritten: set[str] = set()
        # The modules, other than the script, whose code is sent or used.
        self.modules: set[str] = set()
        # The names of the globals that the caller has already dealt with.
        self.handled: set[str] = set()
        self.unnamed_methods: dict[str, list[Any]] = {}
        # The script's classes that have travelled only as the class of an instance.
        self.instance_classes: set[type] = set()
        self._mentioned: set[str] = set()
        self._codes: set[types.CodeType] = set()
        self._followed: set[str] = set()

    def add(self, *things: Any) -> list[types.FunctionType]:
        """Search from these objects, and return the functions that were not reached before."""
        found, pending = [], list(things)
        while pending and self.script is not None:
            for function in self._functions_in(pending.pop()):
                if function.__code__ in self._codes:
                    continue
                found.append(function)
                self._codes.add(function.__code__)
                self.function_names.add(function.__code__.co_name)
                self.overwritten |= global_uses(function.__code__).written_first
                pending += self._mention(names_in(function.__code__))
                for name, value in globals_read(function).items():
                    if name not in self._followed and self.script.binds(name):
                        self._followed.add(name)
                        pending.append(value)
                        if issubclass(type(value), type):  # the code may call it
                            self.instance_classes.difference_update(value.__mro__)
        return found

    def add_methods_named_elsewhere(self) -> list[types.FunctionType]:
        """Reach the waiting methods whose names the code of other modules mentions."""
        names: set[str] = set()
        for module in self._modules_to_read() if self.unnamed_methods else ():
            if (code := module_code(module)) is not None:
                names |= names_in(code) - _DYNAMIC_LOOKUPS
        return self.add(*self._mention(names))

    def add_all_methods(self) -> list[types.FunctionType]:
        return self.add(*self._mention(_DYNAMIC_LOOKUPS))

    def _modules_to_read(self) -> Iterator[str]:
        """Yield the modules in use, and for a package that is not installed, its other modules too."""
        packages = {name.partition(".")[0] for name in self.modules} - {"torch", "spawnsafe", *MAIN_NAMES}
        packages -= sys.stdlib_module_names
        for name in list(sys.modules) if packages else ():
            if name.partition(".")[0] in packages:  # noqa: SIM102
                if name in self.modules or is_project(name):
                    yield name

    def _mention(self, names: set[str] | frozenset[str]) -> list[Any]:
        """Record names that reached code uses, and return the methods that were waiting for them."""
        self._mentioned |= names
        ready = [name for name in self.unnamed_methods if self._is_mentioned(name)]
        return [method for name in ready for method in self.unnamed_methods.pop(name)]

    def _is_mentioned(self, name: str) -> bool:
        return name in self._mentioned or not self._mentioned.isdisjoint(_DYNAMIC_LOOKUPS)

    def _members(self, cls: type) -> Iterator[Any]:
        """Yield the attributes of a script's class that may be used, and make the others wait."""
        foreign_bases = [base for base in cls.__mro__ if base.__module__ not in MAIN_NAMES]
        for name, member in list(vars(cls).items()):
            # Python calls special methods, and a library calls the methods that override its own.
            is_called = name.startswith("__") or any(name in vars(base) for base in foreign_bases)
            if name in _FOR_THE_SENDER or (name in _CONSTRUCTORS and cls in self.instance_classes):
                is_called = False
            if is_called or self._is_mentioned(name):
                yield member
            else:
                self.unnamed_methods.setdefault(name, []).append(member)

    def _functions_in(self, value: Any) -> Iterator[types.FunctionType]:
        pending, seen = collections.deque([value]), {id(value)}
        while pending:
            obj = pending.popleft()
            inside: list[Any] = []
            if type(obj) is types.FunctionType:
                self.modules.add(module := str(obj.__globals__.get("__name__")))
                if module in MAIN_NAMES:
                    yield obj
                inside = [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, vars(obj)]
            elif issubclass(type(obj), type):
                self.modules.add(module := str(vars(obj).get("__module__")))
                if module in MAIN_NAMES:
                    inside = [*self._members(obj), *obj.__bases__, type(obj)]
            elif issubclass(type(obj), types.ModuleType):
                self.modules.add(str(namespace_of(obj).get("__name__")))
            elif not (type(obj) in (list, dict) and len(obj) > _SEARCH_LIMIT):
                inside = [type(obj), *gc.get_referents(obj)]
            for child in inside:
                if len(seen) < _SEARCH_LIMIT and gc.is_tracked(child) and id(child) not in seen:
                    seen.add(id(child))
                    pending.append(child)
