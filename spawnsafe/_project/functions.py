"""Finds the functions inside wrappers, classes and modules."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.inspection import instance_dict
from spawnsafe._project.bytecode import attribute_uses
from spawnsafe._upstream import python_internals

_INNER_FUNCTION = {
    classmethod: "__func__",
    staticmethod: "__func__",
    types.MethodType: "__func__",
    property: "fget",
    functools.partial: "func",
    functools.partialmethod: "func",
    functools.cached_property: "func",
}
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


def assigns_own_dict(cls: type) -> bool:
    """Whether a constructor assigns `self.__dict__`, as a Borg's does so that all instances have the same."""
    constructors = (vars(base).get(name) for base in cls.__mro__ for name in ("__new__", "__init__"))
    codes = (function.__code__ for each in filter(None, constructors) for function in functions_in(each))
    return any("__dict__" in code.co_names and "__dict__" in attribute_uses(code).written for code in codes)
