"""Globals that travelling code reads, but that importing its module would not give it.

In the script those are the names bound under the guard, or by `global` in a function. In another module
they are what is left over from before a reload, or was put there from outside.
"""

from __future__ import annotations

import builtins
import collections
import dis
import gc
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._pickling.receiver_imports import module_code
from spawnsafe._pickling.reducers.modules import globals_for, globals_read, provide, submodule_imports
from spawnsafe._rebuild import MAIN_NAMES

# How many objects to look through, in a top-level value such as a registry, for functions of the script.
_SEARCH_LIMIT = 2000


def from_script(thing: Any, converter: Converter) -> list[Call]:
    """Steps that supply what a function or class of the script reads, directly or through what it calls."""
    script = converter.receiver.script
    if script is None:
        return []
    steps: list[Call] = []
    rebound: dict[str, Any] = {}
    travelling: set[str] = converter.once("travelling functions", set)
    pending = [thing]
    while pending:
        for function in _script_functions_in(pending.pop()):
            if not converter.is_new(("inferred for", function.__code__)):
                continue
            travelling.add(function.__code__.co_name)
            reads = globals_read(function)
            steps += submodule_imports(function.__code__, list(reads.values()), converter)
            for name, value in reads.items():
                if name in vars(builtins) and not script.binds(name) and not script.is_guarded(function.__code__):
                    continue  # under torch this function finds the builtin, whatever the guard calls by its name
                if not converter.is_new(("inferred", name)):
                    continue
                if script.binds(name):
                    rebound[name] = value
                    pending.append(value)
                else:
                    converter.note("inferred-global", value, f"<global {name}>")
                    steps.append(provide(globals_for(function.__globals__, converter)[0], name, value, converter))
    for name, value in rebound.items():
        if script.was_rebound(name, value, travelling):
            converter.note("rebound-global", value, f"<global {name}>")
    return converter.best_effort(steps)


def from_library(function: types.FunctionType, module: str, converter: Converter) -> list[Call]:
    code = converter.once(("module code", module), lambda: module_code(module))
    if code is None:
        return []
    missing = {name: value for name, value in globals_read(function).items() if name not in code.co_names}
    if missing:
        assigned = converter.once(("assigned", module), lambda: set(_assigned_globals(code)))
        missing = {name: value for name, value in missing.items() if name not in assigned and name[:2] != "__"}
    home = globals_for(function.__globals__, converter)[0]
    return converter.best_effort(
        [provide(home, name, value, converter) for name, value in missing.items() if converter.is_new((module, name))]
    )


def _assigned_globals(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL")
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _assigned_globals(const)


def _script_functions_in(value: Any) -> Iterator[types.FunctionType]:
    pending, seen = collections.deque([value]), {id(value)}
    while pending:
        obj = pending.popleft()
        inside: list[Any]
        if type(obj) is types.FunctionType:
            if obj.__globals__.get("__name__") in MAIN_NAMES:
                yield obj
            inside = [*(obj.__closure__ or ()), obj.__defaults__, vars(obj)]
        elif issubclass(type(obj), type):
            inside = [*vars(obj).values(), *obj.__bases__] if vars(obj).get("__module__") in MAIN_NAMES else []
        elif issubclass(type(obj), types.ModuleType) or (type(obj) in (list, dict) and len(obj) > _SEARCH_LIMIT):
            inside = []
        else:
            inside = [type(obj), *gc.get_referents(obj)]
        for child in inside:
            if len(seen) < _SEARCH_LIMIT and gc.is_tracked(child) and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
