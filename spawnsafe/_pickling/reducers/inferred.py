"""Finds the globals that travelling code reads, but that importing its module would not give it.

In the script those are the names bound under the guard, or by `global` in a function. In another module
they are left over from before a reload, or were put there from outside. They are sent by themselves only to a
receiver that does not get the parent's state.
"""

from __future__ import annotations

import builtins
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.inspection import globals_read
from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._pickling.reducers.modules import globals_for, provide, resolve_lazy_import, submodule_imports
from spawnsafe._project.branches import only_in_dead_branches
from spawnsafe._project.likely_code import LikelyCode
from spawnsafe._project.main_script import Script
from spawnsafe._project.reachable import ReachableCode, Read
from spawnsafe._project.receiver_imports import module_code
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import mp_internals
from spawnsafe._upstream.python_internals import global_uses


def note_code(thing: Any, converter: Converter) -> None:
    """Record a function or class that a child gets. If an instance came first, the child need not call the class."""
    is_of_instance = type(thing) is not types.FunctionType and thing in converter.conversions
    converter.code.append((thing, is_of_instance))


def for_child(converter: Converter) -> list[Call]:
    """Return the steps that supply what the code of a whole pass reads."""
    converter.reachable.add_sent_code(converter.code)
    converter.reachable.add_methods_named_by_libraries()
    script = converter.receiver.script
    is_choosing = converter.on_conversion and not converter.start.is_fixed
    in_doubt = script and is_choosing and any(missing_globals(converter.reachable, script))
    if script and in_doubt and not torch_would_fail(LikelyCode(converter.code, converter.start.packages), script):
        return imports_for(converter.reachable, converter)
    return _steps(converter)


def torch_would_fail(code: LikelyCode, script: Script) -> bool:
    """Return whether a child with torch's start is likely to read a global of the script that it lacks."""
    if any(function.__code__.co_name in script.binders for function in code.functions):
        return False
    if not (names := {read.name for read in missing_globals(code, script)} - script.read_only_on_errors):
        return False
    running = {function.__code__.co_name for function in code.functions}
    namespace = mp_internals.script_globals()
    constants = {name: namespace[name] for name in namespace.keys() - script.under_guard}
    return not (script.tree and names <= only_in_dead_branches(script.tree, running, constants))


def from_script(function: types.FunctionType, converter: Converter) -> list[Call]:
    """Return steps that supply what a function of the script reads, directly or through what it calls."""
    if converter.destination.is_child:  # `for_child` sees to it, once all the code is known
        return []
    converter.reachable.add(function)
    return converter.add_optional(_steps(converter))


def _steps(converter: Converter) -> list[Call]:
    if (script := converter.receiver.script) is None:
        return []
    steps = imports_for(converter.reachable, converter)
    for namespace, name, _ in missing_globals(converter.reachable, script):
        if name not in (handled := converter.once(_steps, set)) and name not in (converter.receiver.inherited or ()):
            handled.add(name)
            converter.note("inferred-global", namespace[name], f"<global {name}>")
            module_globals = globals_for(namespace, converter)[0]
            steps.append(provide(module_globals, name, resolve_lazy_import(namespace[name]), converter))
    return steps


def imports_for(reachable: ReachableCode, converter: Converter) -> list[Call]:
    """Return steps that import the submodules which reached code uses. The parent may have done so under the guard."""
    done = converter.once(imports_for, set)
    new = [function for function in reachable.functions if function not in done]
    done.update(new)
    return [
        step
        for function in new
        for step in submodule_imports(function.__code__, list(globals_read(function).values()), converter)
    ]


def missing_globals(reachable: ReachableCode, script: Script) -> Iterator[Read]:
    """Yield the globals of the script that reached code needs, and that importing the script does not bind."""
    function_names = {function.__code__.co_name for function in reachable.functions}
    for key, read in list(reachable.reads.items()):
        if read.namespace.get("__name__") not in MAIN_NAMES or script.binds(read.name) or key in reachable.overwritten:
            continue
        if read.name in vars(builtins) and not script.is_guarded(read.reader):
            continue  # under torch this function finds the builtin, whatever the guard calls by that name
        if not script.copes_without(read.name, function_names):
            yield read


def from_library(function: types.FunctionType, module: str, converter: Converter) -> list[Call]:
    """Return steps that supply the globals which a function reads and its module's source never binds."""
    code = converter.once((from_library, module), lambda: module_code(module))
    if code is None:
        return []
    target, steps = globals_for(function.__globals__, converter)[0], []
    for name, value in globals_read(function).items():
        if name in code.co_names or name.startswith("__") or (module, name) in converter.once(from_library, set):
            continue
        if name not in global_uses(code).written:
            converter.once(from_library, set).add((module, name))
            steps.append(provide(target, name, value, converter))
    return converter.add_optional(steps)
