"""The reducers that users, plug-ins and integrations have registered. They overrule all others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from spawnsafe import _plugins
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction

_reducers: dict[type, tuple[Callable[[Any], Reduction], bool]] = {}
_conversions: dict[type, tuple[Conversion, bool]] = {}


def register(cls: type, reducer: Callable[[Any], Reduction], subclasses: bool = False) -> None:
    """Add a reducer that returns what `__reduce__` would."""
    _reducers[cls] = reducer, subclasses


def register_conversion(cls: type, conversion: Conversion, subclasses: bool = False) -> None:
    """Add an integration's reducer, which sees the destination and may decline with NotImplemented."""
    _conversions[cls] = conversion, subclasses


def find(cls: type, converter: Converter) -> Conversion | None:
    """Return the registered way to send instances of a class, if there is one."""
    for base in cls.__mro__:
        _plugins.activate(str(base.__module__).partition(".")[0])
    for base in cls.__mro__:
        if base in _reducers and (base is cls or _reducers[base][1]):
            if converter.destination.is_child:  # for the child's own children, and for its results
                converter.best_effort([Call(register, base, *_reducers[base], label=f"<reducer of {base.__name__}>")])
            return lambda obj, converter, base=base: _use_reducer(base, obj, converter)  # type: ignore[misc]
        if base in _conversions and (base is cls or _conversions[base][1]):
            return _conversions[base][0]
    return None


def _use_reducer(base: type, obj: Any, converter: Converter) -> Reduction:
    converter.note("registered-reducer", obj)
    return _reducers[base][0](obj)
