"""Holding the garbage collector back while objects are made that will all be kept."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

# A prime that no program would choose, and small enough to be harmless to one that reads it and keeps it.
_RARELY = 1_000_003
_MANY = 100_000


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pickling, loading and importing free next to nothing, so collections would only scan a growing heap."""
    before = gc.get_threshold()
    if before[0] == _RARELY:  # another thread, or an outer call, will put it back
        yield
        return
    gc.set_threshold(_RARELY, *before[1:])
    try:
        yield
    finally:
        # Imported code may have scaled the threshold, or chosen its own.
        young, *older = gc.get_threshold()
        factor, remainder = divmod(young, _RARELY)
        if factor and not remainder:
            _skip_young_scans()
            gc.set_threshold(before[0] * factor, *older)


def _skip_young_scans() -> None:
    """Freezing and thawing moves every object to the oldest generation, unscanned. It would thaw a user's too."""
    if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
