"""Finds the project's functions that a child may run, given what is sent to it, and the globals that they read."""

from __future__ import annotations

import functools
import gc
import heapq
import itertools
import logging
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from spawnsafe._base.inspection import names_in, namespace_of
from spawnsafe._project.bytecode import attribute_uses
from spawnsafe._project.origin import is_core, is_project, is_project_package
from spawnsafe._project.receiver_imports import module_code
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import mp_internals
from spawnsafe._upstream.python_internals import closure_cells, global_uses

# How many objects to look through in one value, and how many items of a container that has more than that.
_SEARCH_LIMIT, _SAMPLE = 2000, 20
# Code that uses one of these may call a method without spelling its name.
_DYNAMIC_LOOKUPS = frozenset({"getattr", "getmembers", "exec"})
_FINDS_MODULES = frozenset({"import_module", "__import__", "locate", "resolve_name"})
# Special methods that code which only has an instance does not usually run.
_CONSTRUCTORS = frozenset({"__init__", "__post_init__"})
_FOR_THE_SENDER = frozenset({"__del__", "__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__"})
# A logger leads to all others, and a descriptor back to its class.
_DEAD_ENDS = (logging.Logger, types.GetSetDescriptorType, types.MemberDescriptorType)
GlobalKey = tuple[int, str]  # the id of a module's globals, and a name


class Read(NamedTuple):
    namespace: dict[str, Any]
    name: str
    reader: types.CodeType


class ReachableCode:
    """A search that follows global names from function to function.

    A method counts as reached once reached code mentions its name. Until then it waits.
    """

    _only_if_named: tuple[str, ...] = ()

    def __init__(self, packages: frozenset[str] = frozenset()) -> None:
        self.functions: list[types.FunctionType] = []
        self.classes: list[type] = []
        self.reads: dict[GlobalKey, Read] = {}
        # The globals to which a reached function gives a value without reading the old one first.
        self.overwritten: set[GlobalKey] = set()
        # The names, attributes and strings in the reached functions.
        self.mentioned: set[str] = set()
        # The modules whose code is used, and the globals of those of the project that are used as objects.
        self.modules: set[str] = set()
        self._module_objects: dict[int, dict[str, Any]] = {}
        self._is_project = functools.partial(is_project, packages=packages)
        self._waiting_methods: dict[str, list[Any]] = {}
        self._seen: set[object] = set()  # only ids, so that the search holds on to none of the caller's data

    def add(self, *things: Any) -> None:
        """Search from these objects."""
        pending = list(things)
        while pending:
            for function in self._functions_in(pending.pop()):
                self.functions.append(function)
                pending += self._mention(self._names_in(function.__code__, function.__globals__))
                pending += self._follow(function)

    def add_sent_code(self, code: Iterable[tuple[Any, bool]]) -> None:
        """Search from the functions and classes in a pickle. With each comes whether it is only an instance's class."""
        for thing, is_of_instance in code:
            self.add(*(self._members(thing, is_called=False) if is_of_instance else [thing]))

    def add_methods_named_by_libraries(self) -> None:
        """Reach the waiting methods whose names the libraries in use mention, as they do their callbacks'."""
        for module in list(self.modules) if self._waiting_methods else ():
            if not is_core(module) and not self._is_project(module) and (code := module_code(module)) is not None:
                self.add(*self._release(self._callbacks_in(code, module)))

    def add_all_that_may_be_used(self) -> None:
        """Reach every method too, and each global that code could find by a name which it computes or shares."""
        while True:
            count = len(self.functions), len(self.reads)
            self.add(*self._release(set(self._waiting_methods)))
            self._add_code_found_at_run_time()
            by_any_name = not self.mentioned.isdisjoint(("getattr", "vars", "__dict__"))
            for namespace in list(self._module_objects.values()):
                self._read_all(
                    namespace, set(namespace) if by_any_name else namespace.keys() & {*self.mentioned, "__getattr__"}
                )
            in_queries = set(re.findall(r"@(\w+)", " ".join(self.mentioned)))  # as in `frame.query("a in @keep")`
            for function in list(self.functions):
                self._read_all(function.__globals__, in_queries)
                if not {"globals", "eval", "exec"}.isdisjoint(global_uses(function.__code__).read):
                    self._read_all(function.__globals__, set(function.__globals__))
            if not self.mentioned.isdisjoint(("__main__", "__globals__", "f_globals")):
                self._read_all(script := mp_internals.script_globals(), set(script))
            if count == (len(self.functions), len(self.reads)):
                return

    def imports_unloaded_module(self) -> bool:
        """Whether reached code imports a module of the project that this process has not."""
        for function in self.functions:
            chains = attribute_uses(function.__code__).read
            for module, name in (chain for chain in chains if len(chain) == 2 and (chain[0], "") in chains):
                if not (found := namespace_of(_imported_module(module, function.__globals__))):
                    if module.startswith(".") or is_project_package(module.partition(".")[0]):
                        return True
                elif name and name not in found and "__path__" in found and self._is_project(found):
                    return True
        return False

    def _add_code_found_at_run_time(self) -> None:
        if "__subclasses__" in self.mentioned:
            self.add(*itertools.chain(*map(type.__subclasses__, set(self.classes))))
        if not self.mentioned.isdisjoint(_FINDS_MODULES) or self.mentioned >= {"sys", "modules"}:
            modules = (module for name, module in sys.modules.copy().items() if name not in MAIN_NAMES)
            self.add(*(module for module in modules if self._is_project(namespace_of(module))))
            for function in self.functions:
                if "modules" in (names := function.__code__.co_names) and {"__name__", "__module__"} & set(names):
                    self._module_objects[id(function.__globals__)] = function.__globals__

    def _read_all(self, namespace: dict[str, Any], names: set[str]) -> None:
        for name in sorted(names):
            if not name.startswith("__") or name == "__getattr__":
                self.add(*self._read(namespace, name, self._read_all.__code__))

    def _read(self, namespace: dict[str, Any], name: str, reader: types.CodeType) -> list[Any]:
        """Record a read. Return the value, if it is new to the search."""
        if name not in namespace or (id(namespace), name) in self.reads:
            return []
        self.reads[id(namespace), name] = Read(namespace, name, reader)
        return [namespace.get(name)]

    def _follow(self, function: types.FunctionType) -> Iterator[Any]:
        """Yield what a function reads, as its own globals or as attributes of the project's modules."""
        code, own = function.__code__, function.__globals__
        self.overwritten.update((id(own), name) for name in global_uses(code).written_first)
        for name in global_uses(code).read:
            yield from self._read(own, name, code)
        for first, *attributes in attribute_uses(code).read:
            found = own[first] if first in own else _imported_module(first, own)
            if namespace_of(found):
                yield found
            for name in attributes:
                if not (namespace := namespace_of(found)) or not self._is_project(namespace):
                    break
                yield from self._read(namespace, name, code)
                found = namespace.get(name)

    def _names_in(self, code: types.CodeType, namespace: dict[str, Any]) -> set[str]:
        return names_in(code)

    def _callbacks_in(self, code: types.CodeType, library: str) -> set[str]:
        return names_in(code)

    def _mention(self, names: set[str]) -> list[Any]:
        self.mentioned |= names
        return self._release(set(self._waiting_methods) if names & _DYNAMIC_LOOKUPS else names)

    def _release(self, names: set[str]) -> list[Any]:
        released = sorted(names & self._waiting_methods.keys())
        return [method for name in released for method in self._waiting_methods.pop(name)]

    def _members(self, cls: type, is_called: bool) -> Iterator[Any]:
        """Yield the attributes of a class that may be used, and make the others wait."""
        if (id(cls), is_called) in self._seen:
            return
        self._seen.add((id(cls), is_called))
        modules = [str(vars(base).get("__module__", "builtins")) for base in cls.__mro__]
        self.modules.update(modules)
        own = [base for base, module in zip(cls.__mro__, modules, strict=True) if self._is_project(module)]
        self.classes += own
        is_dynamic = not self.mentioned.isdisjoint(_DYNAMIC_LOOKUPS)
        for name, member in [item for base in own for item in vars(base).items()]:
            if name in _FOR_THE_SENDER or (name in _CONSTRUCTORS and not is_called):
                continue
            # Python calls special methods, and a library calls the methods that override its own.
            overrides = any(name in vars(base) for base in cls.__mro__ if base not in own)
            is_implied = (name.startswith("__") or overrides) and name not in self._only_if_named
            if is_implied or is_dynamic or name in self.mentioned:
                yield member
            else:
                self._waiting_methods.setdefault(name, []).append(member)
        if own:
            yield type(cls)

    def _functions_in(self, value: Any) -> Iterator[types.FunctionType]:
        """Yield the project's functions in a value. Small containers go first, or records would use up the search."""
        pending, order, room = [(1, 0, value)], itertools.count(1), _SEARCH_LIMIT
        while pending and room:
            alternatives, _, obj = heapq.heappop(pending)
            if id(obj) in self._seen:
                continue
            self._seen.add(id(obj))
            room -= 1
            if type(obj) is types.FunctionType and self._is_project(obj.__globals__):
                yield obj
            for each in (inside := list(filter(gc.is_tracked, self._inside(obj)))):
                heapq.heappush(pending, (alternatives * len(inside), next(order), each))

    def _inside(self, obj: Any) -> list[Any]:
        cls = type(obj)
        if cls is types.FunctionType:
            self.modules.add(str(obj.__globals__.get("__name__")))
            # The cell that `super()` reads holds the method's class, which does not make that class called.
            cells = [cell for name, cell in closure_cells(obj).items() if name != "__class__"]
            return [*cells, obj.__defaults__, obj.__kwdefaults__, vars(obj)]
        if issubclass(cls, type):
            return list(self._members(obj, is_called=True))
        if namespace := namespace_of(obj):
            self.modules.add(str(namespace.get("__name__")))
            if self._is_project(namespace):
                self._module_objects[id(namespace)] = namespace
            return []
        if issubclass(cls, _DEAD_ENDS) or (cls is dict and "__builtins__" in obj):
            return []
        if cls in (list, tuple, dict) and len(obj) > _SEARCH_LIMIT:
            return _sample(list(obj.values()) if cls is dict else obj)
        held = [each for each in gc.get_referents(obj)[:_SEARCH_LIMIT] if each is not cls]
        return [*self._members(cls, is_called=False), *held]


def _sample(items: Any) -> list[Any]:
    """Return the first items, one of each type, and the functions and classes."""
    by_type = dict(zip(map(type, items), items, strict=False))
    code = filter(callable, items) if any(issubclass(cls, type | types.FunctionType) for cls in by_type) else ()
    return [*items[:_SAMPLE], *by_type.values(), *code]


def _imported_module(name: str, importer: dict[str, Any]) -> object:
    level = len(name) - len(relative := name.lstrip("."))
    package = str(importer.get("__package__")).rsplit(".", level - 1)[0] if level else ""
    return sys.modules.get(".".join(filter(None, (package, relative))))
