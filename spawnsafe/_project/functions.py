"""Finds the functions inside wrappers, classes and modules, and the attributes that their code uses."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from spawnsafe._base.inspection import instance_dict, names_in
from spawnsafe._upstream import python_internals
from spawnsafe._upstream.python_internals import nested_code

_INNER_FUNCTION = {
    classmethod: "__func__",
    staticmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools.partialmethod: "func",
    functools.cached_property: "func",
}
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
CODE_TYPES = frozenset({types.FunctionType, python_internals.lru_cache_type(), *_INNER_FUNCTION})


def unwrap_descriptor(value: Any) -> Any:
    """Return the function inside a method, a property or a partial. Any other value is returned as it is."""
    while type(value) in _INNER_FUNCTION:
        value = getattr(value, _INNER_FUNCTION[type(value)])
    return value


def layers_of(value: Any) -> list[Any]:
    """Return a function with all that it wraps, outermost first."""
    layers = [unwrap_descriptor(value)]
    while len(layers) < 20 and not isinstance(layers[-1], type):
        if not callable(inner := instance_dict(layers[-1]).get("__wrapped__")):
            break
        layers.append(unwrap_descriptor(inner))
    return layers


def functions_in(value: Any) -> Iterator[types.FunctionType]:
    """Yield the plain functions that a value is or wraps or, if it is a class, that its own attributes are or wrap."""
    for member in list(vars(value).values()) if issubclass(type(value), type) else [value]:
        yield from (layer for layer in layers_of(member) if type(layer) is types.FunctionType)


def functions_of_module(namespace: dict[str, Any]) -> Iterator[types.FunctionType]:
    """Yield the plain functions among a module's globals, and in the classes that it defines."""
    for value in list(namespace.values()):
        if not issubclass(type(value), type) or value.__module__ == namespace.get("__name__"):
            yield from functions_in(value)


@functools.lru_cache(maxsize=4096)
def words_in(module_code: types.CodeType) -> frozenset[str]:
    return frozenset(names_in(module_code))


@functools.lru_cache(maxsize=4096)
def conditional_names(code: types.CodeType) -> frozenset[str]:
    """Return the names that a module's or a class's body binds in a branch, which another run may not take."""
    names, end = set(), 0
    for step in dis.get_instructions(code) if _JUMPS.intersection(code.co_code[::2]) else ():
        if step.opcode in _JUMPS:
            end = max(end, step.argval)
        elif step.opname in ("STORE_NAME", "STORE_GLOBAL") and step.offset < end:
            names.add(step.argval)
    class_bodies = (each for each in nested_code(code) if not each.co_flags & inspect.CO_OPTIMIZED)
    return frozenset(names).union(*map(conditional_names, class_bodies))


def assigns_own_dict(cls: type) -> bool:
    """Whether a constructor assigns `self.__dict__`, as a Borg's does so that all instances have the same."""
    constructors = (vars(base).get(name) for base in cls.__mro__ for name in ("__new__", "__init__"))
    codes = (function.__code__ for each in filter(None, constructors) for function in functions_in(each))
    return any("__dict__" in code.co_names and "__dict__" in attribute_uses(code).written for code in codes)


class AttributeUses(NamedTuple):
    # Each dotted name that code loads or imports, in parts. A relative import's first part starts with dots.
    read: tuple[tuple[str, ...], ...]
    assigned: frozenset[tuple[str, ...]]  # the same for what it assigns. In both, one that is computed starts with ""

    @property
    def written(self) -> set[str]:
        return {chain[-1] for chain in self.assigned}


@functools.lru_cache(maxsize=4096)
def attribute_uses(code: types.CodeType) -> AttributeUses:
    """Return the attributes that a piece of code, or code nested in it, uses."""
    chains: list[list[str]] = []
    chain: list[str] | None = None
    written, module, numbers = set(), "", [0]
    for step in dis.get_instructions(code):
        if step.opname == "STORE_ATTR":
            written.add((*(chain or [""]), step.argval))
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if chain is None:
                chains.append(chain := [""])
            chain.append(step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")):
            chains.append(chain := [step.argval if type(step.argval) is str else step.argval[-1]])
        elif step.opname != "EXTENDED_ARG":
            chain = None
        if step.opname == "IMPORT_NAME":
            chains.append([module := "." * min(abs(numbers[-1]), 9) + step.argval, ""])
        elif step.opname == "IMPORT_FROM":
            chains.append([module, step.argval])
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) is int:  # an import's level
            numbers.append(step.argval)
    nested = list(map(attribute_uses, nested_code(code)))
    read = [*(tuple(chain) for chain in chains if len(chain) > 1), *(chain for each in nested for chain in each.read)]
    return AttributeUses(tuple(dict.fromkeys(read)), frozenset(written).union(*(each.assigned for each in nested)))
