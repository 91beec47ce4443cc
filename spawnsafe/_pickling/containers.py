"""Reads containers in one step, because another thread may change them while they are pickled.

Plain pickle holds the GIL for as long as it meets only plain objects. Our conversions run Python code for each
object, which lets other threads in.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from spawnsafe._upstream import mp_internals

# Pickle reads these itself, and never asks a reducer.
_BUILT_IN = frozenset({dict, list, set})
# A reduction of these, and of their subclasses, ends in an iterator over the live object.
ITERATED = (dict, list, deque)
# An attempt fails only if another thread gets in within a few instructions.
_ATTEMPTS = 20


def may_change() -> bool:
    """Return whether this process has another thread that runs the program's code."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return not all(map(mp_internals.is_multiprocessing_thread, others))


def listed_reduction(reduce: Callable[[], Any]) -> Any:
    """Return `reduce()` with lists for its two iterators. Ask again if their container has changed in between."""
    attempts = _ATTEMPTS
    while True:
        reduction = reduce()
        try:
            return with_items(reduction, list)
        except RuntimeError:
            attempts -= 1
            if not attempts:
                raise


def with_items(reduction: Any, wrap: Callable[[Any], Any]) -> Any:
    """Apply `wrap` to the two iterators that a reduction may hold, each of which can be read only once."""
    if type(reduction) is not tuple or len(reduction) < 4 or reduction[3:] == (None, None):
        return reduction
    return (*reduction[:3], *(None if items is None else wrap(items) for items in reduction[3:5]), *reduction[5:])


def copier(copies: dict[int, Any]) -> Callable[[Any], Any]:
    """Return a `persistent_id` that gives a copy in place of each built-in container. The loader keeps that copy.

    `copies` has each by the id of its original. One that is None there is left to pickle.
    """
    originals = []  # keeps the ids from being used again

    def copy_of(obj: Any) -> Any:
        if type(obj) not in _BUILT_IN:
            return None
        if id(obj) not in copies:
            originals.append(obj)
            copies[id(obj)] = obj.copy()
        return copies[id(obj)]

    return copy_of
