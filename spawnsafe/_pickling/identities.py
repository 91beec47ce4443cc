"""Keeps `math.nan` and some strings the same objects in a child with the parent's state. Pickle makes new ones.

A NaN equals nothing, so `is`, `in` and a look-up by key find only that very object. Old code has `split is "train"`.
"""

from __future__ import annotations

import io
import math
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Call

_PICKLED_NAN = pickle.dumps(math.nan, 2)[2:-1]
# What is sent in place of each one, by its id.
references: dict[int, Call] = {}
_strings: list[str] = []  # keeps their ids from being used again
# The C pickler shows floats and strings only to a `persistent_id`, which is slow. So it gets none without need.
_is_needed = False


def register_nan(module: str) -> None:
    """Add the `nan` of a module that has been imported."""
    references[id(sys.modules[module].nan)] = Call(_rebuild.imported_global, module, "nan")


def register_literals(strings: Iterable[str]) -> None:
    global _is_needed
    for text in strings:
        if id(text) not in references:
            _strings.append(text)
            references[id(text)], _is_needed = Call(_interned, text.encode("utf-8", "surrogatepass")), True


def _interned(data: bytes) -> str:
    return sys.intern(data.decode("utf-8", "surrogatepass"))


def enable_if_nan(stream: io.BytesIO) -> bool:
    """Return whether a pickle has to be made again, now with the hook."""
    global _is_needed
    if _is_needed:
        return False
    _is_needed = _PICKLED_NAN in stream.getvalue()
    return _is_needed


def add_to(hook: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """Return a `persistent_id` that gives the references, and asks `hook` about all else."""
    if not _is_needed:
        return hook
    find = references.get
    return (lambda obj: find(id(obj))) if hook is None else (lambda obj: find(id(obj)) or hook(obj))


register_nan("math")
