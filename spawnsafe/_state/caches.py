"""The results that an `lru_cache` holds. One is often a singleton, such as settings that `main()` has changed."""

from __future__ import annotations

import types
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._project.functions import unwrap_descriptor
from spawnsafe._state import fields
from spawnsafe._upstream import python_internals


def filling(cached: Any, place: fields.Place) -> Call | None:
    """Return the call that gives the child's cache at a place this one's results, or None if that can't be done."""
    if type(cached.__wrapped__) is not types.FunctionType:
        return None
    return Call(_fill, place, python_internals.cached_calls(cached))


def _fill(place: fields.Place, calls: list[tuple[tuple[Any, ...], dict[str, Any], Any]]) -> None:
    """A cache takes only what its function returns, so that function is given other code for a moment."""
    cached = unwrap_descriptor(fields.get(*place))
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
