"""Questions about a class, an instance, a function or a module. None of them runs the object's own code."""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._upstream import python_internals

_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__")


def definer(cls: type, name: str) -> type | None:
    """The class in the MRO that supplies a name. `object` counts as nobody."""
    return next((base for base in cls.__mro__[:-1] if name in vars(base)), None)


def pickles_itself(cls: type, base: type = object, hooks: tuple[str, ...] = _PICKLE_HOOKS) -> bool:
    """Whether the class has ideas of its own about pickling, beyond those it has from `base`."""
    return any(definer(cls, hook) not in (None, *base.__mro__) for hook in hooks)


def native_base(cls: type) -> type:
    """The first class in the MRO that was not made by a class statement."""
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
    """Each variable that has a value yet: its position, its step in a path, and that value."""
    code = function.__code__
    where = f"{code.co_name} at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
        with contextlib.suppress(ValueError):
            yield index, f"<closure variable {name} of {where}>", cell.cell_contents


def namespace_of(module: object) -> dict[str, Any]:
    """A module's dictionary, without waking a lazy module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def slots(obj: Any) -> dict[str, Any]:
    found = {}
    for name in python_internals.slot_names(type(obj)):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)
    return found


def fields(obj: Any) -> Any:
    """The state that pickle takes by default, read without going through `__getattr__`."""
    return (instance_dict(obj), filled) if (filled := slots(obj)) else instance_dict(obj) or None


def is_storage(attachment: object) -> bool:
    return "torch" in sys.modules and type(attachment) is sys.modules["torch"].UntypedStorage
