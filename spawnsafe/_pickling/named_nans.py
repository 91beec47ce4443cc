"""Keeps `math.nan` and its like the same object in a child with the parent's state. Pickle makes new floats.

A NaN equals nothing, so `is`, `in` and a look-up by key find only that very object.
"""

from __future__ import annotations

import io
import math
import pickle
import sys
from collections.abc import Callable
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Call

_PICKLED = pickle.dumps(math.nan, 2)[2:-1]
# What is sent in place of each one, by its id.
references: dict[int, Call] = {}
# The C pickler shows floats only to a `persistent_id`, which is slow. So it gets none until a pickle has held a NaN.
_was_met = False


def register(module: str) -> None:
    """Add the `nan` of a module that has been imported."""
    references[id(sys.modules[module].nan)] = Call(_rebuild.imported_global, module, "nan")


def is_first_met_in(stream: io.BytesIO) -> bool:
    """Return whether a pickle has to be made again, now with the hook."""
    global _was_met
    if _was_met:
        return False
    _was_met = _PICKLED in stream.getvalue()
    return _was_met


def add_to(hook: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """Return a `persistent_id` that gives the references, and asks `hook` about all else."""
    if not _was_met:
        return hook
    find = references.get
    return (lambda obj: find(id(obj))) if hook is None else (lambda obj: find(id(obj)) or hook(obj))


register("math")
