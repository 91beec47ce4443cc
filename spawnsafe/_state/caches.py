"""The results that an `lru_cache` holds. One is often a singleton, such as settings that `main()` has changed."""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._project.functions import layers_of
from spawnsafe._state import fields
from spawnsafe._state.definitions import layer_at
from spawnsafe._upstream import python_internals


def refill_calls(value: Any, place: fields.Place) -> Iterator[Call]:
    """Yield the calls that give each cache among the wrappers at a place the results that it has here."""
    for index, layer in enumerate(layers_of(value)):
        is_cache = type(layer) is python_internals.lru_cache_type()
        if is_cache and type(layer.__wrapped__) is types.FunctionType:
            yield Call(_fill, layer_at(place, index), python_internals.cached_calls(layer))


def _fill(cached: Any, calls: list[tuple[tuple[Any, ...], dict[str, Any], Any]]) -> None:
    """A cache takes only what its function returns, so that function is given other code for a moment."""
    function = cached.__wrapped__
    code, defaults = function.__code__, function.__kwdefaults__
    cached.cache_clear()
    try:
        function.__code__ = _given_result.__code__.replace(co_freevars=code.co_freevars)
        for args, kwargs, result in calls:
            function.__kwdefaults__ = {"_spawnsafe_result": result}
            cached(*args, **kwargs)
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


def _given_result(*args: Any, _spawnsafe_result: Any, **kwargs: Any) -> Any:
    return _spawnsafe_result
