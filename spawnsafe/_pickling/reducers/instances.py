"""Ordinary objects that pickle loads wrongly or not at all: wrappers, exceptions and views of dictionaries."""

from __future__ import annotations

import functools
import struct
from collections import OrderedDict
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import (
    definer,
    fields,
    has_user_hooks,
    instance_dict,
    native_base,
    pickles_itself,
    slots,
)
from spawnsafe._pickling import containers
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, labelled, then
from spawnsafe._upstream import python_internals

_REDUCERS = ("__reduce_ex__", "__reduce__")


class _NeedsField(BaseException):
    """Not an Exception, so that no `except` in the probed code hides it."""


class _Empty:
    """An instance as pickle has it just before it asks for `__setstate__`."""

    def __getattr__(self, name: str) -> Any:
        raise _NeedsField(name)

    def __getitem__(self, key: object) -> Any:
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return False


def _probe(cls: Any) -> tuple[bool, str | None]:
    """Return whether `__getattr__` misleads pickle on an empty instance, and which field it forwards to."""
    try:
        cls.__getattr__(_Empty(), "__setstate__")
    except _NeedsField as need:
        return True, need.args[0]
    except AttributeError:
        return False, None
    except Exception:
        pass
    return True, None


def _forwarding(field: str | None, obj: Any, converter: Converter) -> Reduction:
    cls: Any = type(obj)
    if issubclass(cls, dict) and instance_dict(obj) is obj:
        return _own_dict(obj, converter)
    state = _own_reduction(obj, converter)[2] if definer(cls, "__getstate__") else fields(obj)
    if _inherited_state_drops(obj, field, state):
        state = fields(obj)
    elif definer(cls, "__setstate__"):
        return _blank(obj, state, None, converter)
    converter.note("forwarding", obj)
    return _blank(obj, state, _rebuild.set_fields, converter)


def _inherited_state_drops(obj: Any, field: str | None, state: Any) -> bool:
    """Return whether a wrapper subclasses what it wraps, and inherits a `__getstate__` that leaves that out."""
    cls = type(obj)
    bases = (definer(cls, "__getattr__") or cls).__mro__[1:]
    owner = definer(cls, "__getstate__")
    inherited = owner in bases and definer(cls, "__setstate__") in (None, *bases)
    wraps_its_base = owner in type(instance_dict(obj).get(field or "")).__mro__
    return inherited and wraps_its_base and isinstance(state, dict) and field not in state


def _own_reduction(obj: Any, converter: Converter) -> tuple[Any, ...]:
    return (*converter.ask(obj), None, None, None)[:5]


def _blank(obj: Any, state: Any, setter: Any, converter: Converter) -> Reduction:
    """Do what `object.__reduce_ex__` does, except that on Python 3.10 it asks the wrapped object for the state."""
    cls = type(obj)
    if native_base(cls) not in (object, dict, list, tuple):
        function, args, _, items, pairs = _own_reduction(obj, converter)
        return function, args, state, items, pairs, setter
    args, kwargs = (), {}
    if definer(cls, "__getnewargs_ex__"):
        args, kwargs = cls.__getnewargs_ex__(obj)
    elif definer(cls, "__getnewargs__"):
        args = cls.__getnewargs__(obj)
    items = iter(list(obj)) if issubclass(cls, list) else None
    pairs = iter(list(cls.items(obj))) if issubclass(cls, dict) else None
    return _rebuild.blank, (cls, args, kwargs), state, items, pairs, setter


def _own_dict(obj: Any, converter: Converter) -> Reduction:
    """Send an object with `self.__dict__ = self`, which pickle would load as two dictionaries."""
    if instance_dict(obj) is not obj:
        return _container(obj, converter)
    converter.note("forwarding", obj)
    return then(_rebuild.own_dict, (type(obj),), _rebuild.set_items, dict(obj))


def _container(obj: Any, converter: Converter) -> Reduction:
    """Take the items of a deque, or of a subclass of dict or list, at once if another thread may change them."""
    asks = converter.once((_container, type(obj)), lambda: containers.may_change() or has_user_hooks(type(obj)))
    return converter.ask(obj) if asks else NotImplemented


def _exception(error: BaseException, converter: Converter) -> Reduction:
    """Send an exception without its constructor. Pickle would call that with `error.args`, which is the message."""
    cls = type(error)
    builtin = _builtin_base(cls)
    _, args, *state = builtin.__reduce__(error)
    # Such as the name in an ImportError, which is in no dictionary.
    native = {name: value for name, value in dict(*filter(None, state)).items() if name not in vars(error)}
    converter.note("exception", error)
    own = instance_dict(error), {**native, **slots(error)}
    return then(_rebuild.exception, (cls, builtin, args), _rebuild.set_fields, own)


def _builtin_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def _view(base: type, kind: str, view: Any, converter: Converter) -> Reduction:
    """Keep a view attached to the dictionary that travels with it."""
    converter.note("view", view)
    return _rebuild.dict_view, (base, kind, labelled(".mapping", python_internals.viewed_mapping(view)))


def _memory_view(view: memoryview, converter: Converter) -> Reduction:
    """Copy a view of bytes, which nothing can change. A copy of any other view would be cut off from its memory."""
    if type(view.obj) is not bytes:
        return NotImplemented
    converter.note("view", view)
    return memoryview.cast, (Call(memoryview, view.tobytes()), view.format, *([view.shape] if view.ndim != 1 else []))


def _struct(layout: struct.Struct, converter: Converter) -> Reduction:
    converter.note("rebuilt", layout)
    return struct.Struct, (layout.format,)


BY_TYPE: dict[type, Conversion] = {
    type(getattr(base(), kind)()): functools.partial(_view, base, kind)
    for base in (dict, OrderedDict)
    for kind in ("keys", "values", "items")
}
BY_TYPE[memoryview] = _memory_view
BY_TYPE[struct.Struct] = _struct


def for_class(cls: type) -> Conversion | None:
    if issubclass(cls, BaseException):
        builtin = _builtin_base(cls)
        constructs = pickles_itself(cls, builtin, ("__init__", "__new__"))
        return _exception if constructs and not pickles_itself(cls, builtin, _REDUCERS) else None
    if pickles_itself(cls, native_base(cls), _REDUCERS):
        return _container if issubclass(cls, containers.ITERATED) else None
    if definer(cls, "__getattr__"):
        misleads, field = _probe(cls)
        if misleads and (field is not None or not definer(cls, "__setstate__")):
            return functools.partial(_forwarding, field)
    if native_base(cls) is dict and not pickles_itself(cls, dict) and cls.__dictoffset__:
        return _own_dict
    return _container if issubclass(cls, containers.ITERATED) else None
