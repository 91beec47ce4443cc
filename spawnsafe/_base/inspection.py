"""Questions about a class, an instance, a function or a module. None of them runs the object's own code."""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

from spawnsafe._upstream import python_internals
from spawnsafe._upstream.python_internals import global_uses, nested_code

_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")


def definer(cls: type, name: str) -> type | None:
    """Return the class in the MRO that defines a name, or None if only `object` or no class does."""
    return next((base for base in cls.__mro__[:-1] if name in vars(base)), None)


def pickles_itself(cls: type, base: type = object, hooks: tuple[str, ...] = _PICKLE_HOOKS) -> bool:
    """Return whether the class defines one of the hooks, other than by inheriting it from `base`."""
    return any(definer(cls, hook) not in (None, *base.__mro__) for hook in hooks)


def has_user_hooks(cls: type, trusted: Container[str] = ()) -> bool:
    """Return whether pickling an instance runs a hook from outside Python and the `trusted` packages."""
    owners = (definer(cls, hook) for hook in (*_PICKLE_HOOKS, "__getnewargs__", "__getnewargs_ex__"))
    return any(
        not owner.__flags__ & python_internals.IMMUTABLE_TYPE
        and (package := str(owner.__module__).partition(".")[0]) not in sys.stdlib_module_names
        and package not in trusted
        for owner in owners
        if owner is not None
    )


def native_base(cls: type) -> type:
    """Return the first class in the MRO that was not made by a class statement."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & python_internals.IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinMethodType)
    )


def instance_dict(obj: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return {}


def closure_variables(function: types.FunctionType) -> Iterator[tuple[int, str, Any]]:
    """Yield each variable that has a value yet: its position, its step in a path, and that value."""
    code = function.__code__
    where = f"{code.co_name} at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
        with contextlib.suppress(ValueError):
            yield index, f"<closure variable {name} of {where}>", cell.cell_contents


def globals_read(function: types.FunctionType) -> dict[str, Any]:
    namespace = function.__globals__
    return {name: namespace[name] for name in global_uses(function.__code__).read if name in namespace}


def names_in(code: types.CodeType) -> set[str]:
    """Return the global names, attribute names and strings that code, or code nested in it, mentions."""
    strings = (const for const in code.co_consts if type(const) is str)
    return {*code.co_names, *strings}.union(*map(names_in, nested_code(code)))


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's dictionary, without waking a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def slots(obj: Any) -> dict[str, Any]:
    found = {}
    for name in python_internals.slot_names(type(obj)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)
    return found


def fields(obj: Any) -> Any:
    """Return the state that pickle takes by default, read without going through `__getattr__`."""
    return (instance_dict(obj), filled) if (filled := slots(obj)) else instance_dict(obj) or None


def is_storage(attachment: object) -> bool:
    return "torch" in sys.modules and type(attachment) is sys.modules["torch"].UntypedStorage


def set_class_attribute(cls: type, name: str, value: Any) -> None:
    """Set an attribute without running a metaclass's Python code."""
    try:
        type.__setattr__(cls, name, value)
    except TypeError:  # a native metaclass insists on its own method
        setattr(cls, name, value)
