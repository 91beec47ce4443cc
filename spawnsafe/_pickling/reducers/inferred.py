"""Sends the globals that travelling code reads, but that importing its module would not give it.

In the script those are the names bound under the guard, or by `global` in a function. In another module
they are left over from before a reload, or were put there from outside.
"""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.inspection import globals_read
from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.reachable import ReachableCode
from spawnsafe._pickling.reducers.modules import globals_for, provide, resolve_lazy_import, submodule_imports
from spawnsafe._project.receiver_imports import module_code
from spawnsafe._upstream.python_internals import global_uses


def from_script(thing: Any, converter: Converter) -> list[Call]:
    """Return steps that supply what a function or class of the script reads, directly or through what it calls."""
    reachable = converter.reachable
    was_waiting = bool(reachable.unnamed_methods)
    functions = reachable.add(thing)
    if not converter.destination.has_attachments:  # nothing can be sent later
        functions += reachable.add_all_methods()
    elif reachable.unnamed_methods and not was_waiting:
        converter.speculative_steps.insert(0, functools.partial(_for_methods_named_elsewhere, converter))
    return converter.best_effort(_steps(functions, converter))


def _for_methods_named_elsewhere(converter: Converter) -> list[Call]:
    converter.best_effort(_steps(converter.reachable.add_methods_named_elsewhere(), converter))
    # No code names the remaining methods, so they are probably the parent's. But a library may call them.
    converter.speculative_steps.append(lambda: _steps(converter.reachable.add_all_methods(), converter, imports=False))
    return []


def _steps(functions: list[types.FunctionType], converter: Converter, imports: bool = True) -> list[Call]:
    script, reachable = converter.receiver.script, converter.reachable
    if script is None:
        return []
    if converter.destination.is_child:
        converter.receiver.set_by_receiver |= reachable.overwritten
    steps: list[Call] = []
    for function in functions:
        reads = globals_read(function)
        missing = set(missing_globals(function, reachable))
        if converter.destination is Destination.MESSAGE:
            missing -= converter.receiver.inherited or set()
        if imports:
            reads |= {name: resolve_lazy_import(value) for name, value in reads.items() if name in missing}
        used = [value for name, value in reads.items() if imports or script.binds(name)]
        steps += submodule_imports(function.__code__, used, converter)
        for name, value in reads.items():
            if name in reachable.handled or not (name in missing or script.binds(name)):
                continue
            reachable.handled.add(name)
            if name in missing:
                converter.note("inferred-global", value, f"<global {name}>")
                step = provide(globals_for(function.__globals__, converter)[0], name, value, converter)
                if name in reachable.overwritten and converter.destination.has_attachments:
                    converter.speculative_steps.append(functools.partial(list, [step]))
                else:
                    steps.append(step)
            elif script.was_rebound(name, value, reachable.function_names):
                converter.note("rebound-global", value, f"<global {name}>")
    return steps


def missing_globals(function: types.FunctionType, reachable: ReachableCode) -> Iterator[str]:
    """Yield the globals that a function of the script needs, and that importing the script does not bind."""
    script, code = reachable.script, function.__code__
    for name in global_uses(code).read:
        if script is None or script.binds(name):
            continue
        if name in vars(builtins) and not script.is_guarded(code):
            continue  # under torch this function finds the builtin, whatever the guard calls by that name
        if not script.copes_without(name, code, reachable.function_names):
            yield name


def from_library(function: types.FunctionType, module: str, converter: Converter) -> list[Call]:
    """Return steps that supply the globals which a function reads and its module's source never binds."""
    code = converter.once((from_library, module), lambda: module_code(module))
    if code is None:
        return []
    home, steps = globals_for(function.__globals__, converter)[0], []
    for name, value in globals_read(function).items():
        if name in code.co_names or name.startswith("__") or f"{module}.{name}" in converter.reachable.handled:
            continue
        if name not in converter.once((global_uses, module), lambda: global_uses(code)).written:
            converter.reachable.handled.add(f"{module}.{name}")
            steps.append(provide(home, name, value, converter))
    return converter.best_effort(steps)
