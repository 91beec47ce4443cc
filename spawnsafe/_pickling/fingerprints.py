"""Numbers that change when a value is edited, so that a pool's worker knows when to take it again."""

from __future__ import annotations

import io
import pickle
import types
from typing import Any

from spawnsafe._base.inspection import closure_variables, fields, has_user_hooks

_LITERALS = (str, int, float, bool, type(None))


def shallow(value: Any) -> int:
    """Return a number that changes when a name is bound to another value."""
    return hash(pickle.dumps(value)) if type(value) in _LITERALS else id(value)


def deep(value: Any) -> int:
    """Return a number that also changes when the value is edited in place. No hook of the user's is called."""
    try:
        _Fingerprinter(stream := io.BytesIO()).dump(value)
    except Exception:
        return id(value)
    return hash(stream.getvalue())


class _Fingerprinter(pickle.Pickler):
    """Writes a pickle that is only ever hashed."""

    def reducer_override(self, obj: Any) -> Any:
        return NotImplemented if obj is tuple or (parts := _parts(obj)) is None else (tuple, (), parts)


def _parts(obj: Any) -> Any:
    """Return what stands for an object, or None if its own reduction does."""
    cls = type(obj)
    if cls is types.FunctionType:
        return hash(obj.__code__), obj.__defaults__, obj.__kwdefaults__, list(closure_variables(obj))
    if cls in (classmethod, staticmethod):
        return [obj.__func__]
    if issubclass(cls, type | types.ModuleType | types.BuiltinFunctionType) or hasattr(cls, "data_ptr"):
        return [id(obj)]
    if callable(obj) and cls is not types.MethodType:  # such as a model, which is costly to look through
        return [id(obj)]
    if not has_user_hooks(cls):
        return None
    items = dict.copy(obj) if issubclass(cls, dict) else list.copy(obj) if issubclass(cls, list) else id(obj)
    return id(cls), items, fields(obj)
