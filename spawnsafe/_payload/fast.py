"""The C pickler, whose one pass is all that a good launch pays for."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Container
from typing import Any

from spawnsafe._payload.converter import Converter
from spawnsafe._payload.trail import Trail

# torch's launcher uses 4. Under 5, a read-only array would arrive read-only.
PROTOCOL = 4
# Before 3.12 only the recursion limit stands between the C pickler and the end of the stack.
_SAFE_RECURSION_LIMIT = 10_000

PersistentId = Callable[[Any], Any]


def can_overflow_stack() -> bool:
    return sys.version_info < (3, 12) and sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT


class FastPickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, converter: Converter) -> None:
        self.reducer_override = converter.reduce  # type: ignore[method-assign]
        self.dispatch_table = converter.dispatch_table
        super().__init__(stream, PROTOCOL)

    def write(self, obj: Any, trail: Trail | None = None, optional: bool = False) -> bool:
        self.dump(obj)
        return True

    def reached(self) -> Container[int]:
        return self.memo.copy()


def fast_pickler(stream: io.BytesIO, converter: Converter, persistent_id: PersistentId | None) -> FastPickler:
    if persistent_id is None:
        return FastPickler(stream, converter)
    # The hook costs a call for every object, so only a pickler that needs it has one.
    hooked = type("FastPickler", (FastPickler,), {"persistent_id": staticmethod(persistent_id)})
    return hooked(stream, converter)
