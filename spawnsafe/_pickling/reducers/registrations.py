"""Enters a class that goes by value in the registries where its base's `__init_subclass__` has put it.

The receiver usually runs that hook again. But a class does not record the keywords of its statement, so a hook that
takes some would register it under another key, or not at all.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import definer, globals_read, namespace_of
from spawnsafe._pickling.converter import Call, Converter


def registration_steps(cls: type, converter: Converter) -> list[Call]:
    owner = next(filter(None, (definer(base, "__init_subclass__") for base in cls.__bases__)), None)
    hook = owner and getattr(vars(owner)["__init_subclass__"], "__func__", None)
    if owner is None or type(hook) is not types.FunctionType or not converter.receiver.can_import(owner):
        return []
    if hook.__code__.co_argcount + hook.__code__.co_kwonlyargcount < 2:  # it names no keyword
        return []
    steps = [
        Call(operator.setitem, there, key, cls)
        for registry, there in _places(owner, hook, converter)
        if issubclass(type(registry), dict)
        for key, value in list(dict.items(registry))
        if value is cls
    ]
    return [*steps, Call(_rebuild.finish, cls, None)] if steps else []  # a finished class is not given to the hook


def _places(owner: type, hook: types.FunctionType, converter: Converter) -> Iterator[tuple[Any, Call]]:
    """Yield the attributes of the hook's class, and the globals of its module and of those that it calls into."""
    for name, value in list(vars(owner).items()):
        yield value, Call(getattr, owner, name)
    used = (hook, *globals_read(hook).values())
    namespaces = (each.__globals__ if type(each) is types.FunctionType else namespace_of(each) for each in used)
    for namespace in {id(each): each for each in namespaces}.values():
        if (module := converter.receiver.module_of(namespace)) is not None:
            for name, value in list(namespace.items()):
                if module not in _rebuild.MAIN_NAMES or name in globals_read(hook):  # others may be guarded
                    yield value, Call(_rebuild.imported_global, module, name)
