"""Holding the garbage collector back while objects are made that will all be kept."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# A prime that no program would choose, and small enough to be harmless to one that reads it and keeps it.
_RARELY = 1_000_003
_MANY, _MANY_COLLECTIONS = 100_000, 50
YOUNGEST, OLDEST = 0, 2


@contextlib.contextmanager
def gc_paused(generation: int = YOUNGEST) -> Iterator[None]:
    """Put off the collection of a generation and of older ones, which would only scan a growing heap."""
    before = gc.get_threshold()[generation]
    if before == _RARELY:  # another thread, or an outer call, will put it back
        yield
        return
    _set_threshold(generation, _RARELY)
    try:
        yield
    finally:
        # Imported code may have scaled the threshold, or chosen its own.
        factor, remainder = divmod(gc.get_threshold()[generation], _RARELY)
        if factor and not remainder:
            _skip_due_scans()
            _set_threshold(generation, before * factor)


def _set_threshold(generation: int, value: int) -> None:
    thresholds = list(gc.get_threshold())
    thresholds[generation] = value
    gc.set_threshold(*thresholds)


def _skip_due_scans() -> None:
    """Freezing and thawing skips the scans that have become due. It would thaw a user's frozen objects too."""
    young, _, old = gc.get_count()
    if (young > _MANY or old > _MANY_COLLECTIONS) and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
