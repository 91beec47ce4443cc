"""Gives a child with the parent's state the instances of subclasses as fork would: whole, and without running them.

Pickle calls the class's `__new__`, `__init__`, `__setitem__` or `append` on data that has been through them once,
and the hooks of many base classes drop a subclass's attributes.
"""

from __future__ import annotations

import functools
import random
from collections import OrderedDict, defaultdict, deque
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import definer, instance_dict, native_base, slots
from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Conversion, Converter, Reduction, labelled, then
from spawnsafe._project.origin import is_project

_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__getnewargs_ex__")
_GENERATOR: Any = native_base(random.Random)
# How contents are put into each native base that has some to change.
_FILLERS: dict[type, Any] = {
    **{base: base.update for base in (dict, defaultdict, set)},
    **{base: base.extend for base in (list, deque)},
    OrderedDict: lambda obj, items: [OrderedDict.__setitem__(obj, *item) for item in items.items()],
    _GENERATOR: _GENERATOR.setstate,
}
_VALUES = (tuple, str, bytes, int, float, complex)


def conversion_for(cls: type, converter: Converter) -> Conversion | None:
    """Return the conversion for a class that has only Python's own pickling hooks, if those could get it wrong."""
    if not converter.is_like_fork or cls is random.Random:
        return None
    if cls is defaultdict:
        return _own_factory
    base = native_base(cls)
    owners = ((definer(cls, hook), hook) for hook in _HOOKS)
    modules = {getattr(vars(owner)[hook], "__module__", None) for owner, hook in owners if owner is not None}
    if cls is base or not modules <= {None, "collections", "random"}:
        return None
    if definer(cls, "__new__") in (None, *base.__mro__):
        applies = (base in _FILLERS or base is frozenset) and not _is_right_as_pickled(cls, base)
    else:  # a library's `__new__` may look up a singleton in a table, which the parent's state leaves out
        is_own = is_project(getattr(cls.__new__, "__globals__", {}), converter.start.packages)
        applies = is_own and base in (object, frozenset, *_VALUES, *_FILLERS)
    return functools.partial(_whole, base) if applies else None


def _is_right_as_pickled(cls: type, base: type) -> bool:
    """Whether pickle runs none of the class's code. It is then several times as fast, which matters for records."""
    used = (*_HOOKS, "__setitem__", "append", "extend", "items", "__iter__")
    return base in (dict, list) and all(definer(cls, name) in (None, *base.__mro__) for name in used)


def _own_factory(mapping: Any, converter: Converter) -> Reduction:
    """Send a defaultdict whose factory is its own method, as `__len__` is in a vocabulary."""
    is_own = type(mapping.default_factory) is type(mapping.__len__) and mapping.default_factory.__self__ is mapping
    return _whole(defaultdict, mapping, converter) if is_own else NotImplemented


def _whole(base: Any, obj: Any, converter: Converter) -> Reduction:
    cls, fields = type(obj), (instance_dict(obj), slots(obj))
    if fields[0] is obj:
        return NotImplemented
    if base not in _FILLERS:
        args = base.__getnewargs__(obj) if base in _VALUES else () if base is object else [list(base.__iter__(obj))]
        return then(base.__new__, (cls, *args), _rebuild.set_fields, fields)
    if base is defaultdict:
        fields[1]["default_factory"] = obj.default_factory
    if issubclass(base, dict):
        contents: Any = dict(list(base.items(obj)))  # a list is made in one step, before another thread can interfere
    else:
        contents = base.getstate(obj) if base is _GENERATOR else list(base.__iter__(obj))
    arguments = ((), obj.maxlen) if base is deque else ()
    return then(reopening.construct, (cls, base, arguments, {}), _fill, (*fields, base, labelled("", contents)))


def _fill(obj: Any, state: tuple[Any, ...]) -> None:
    _rebuild.set_fields(obj, state[:2])
    _FILLERS[state[2]](obj, state[3])


def with_attributes(obj: Any, attributes: dict[str, Any], converter: Converter) -> Reduction:
    """Return a library's own reduction, which ends in `__setstate__`, with its slots and these attributes."""
    if not converter.is_like_fork or not (attributes or slots(obj)):
        return NotImplemented
    function, args, *state = converter.ask(obj)[:3]  # a singleton has no state
    return then(function, args, _set_state, (attributes, slots(obj), *state)) if state else (function, args)


def _set_state(obj: Any, state: tuple[Any, ...]) -> None:
    obj.__setstate__(state[2])
    _rebuild.set_fields(obj, state[:2])
