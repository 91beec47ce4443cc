"""Holding the garbage collector back while objects are made that will all be kept."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_RARELY = 1 << 30
_MANY = 100_000


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Pickling, loading and importing free next to nothing, so collections would only scan a growing heap."""
    before = gc.get_threshold()
    if before[0] == _RARELY:  # another thread, or an outer call, will put it back
        yield
        return
    gc.set_threshold(_RARELY, *before[1:])
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _RARELY:  # or else the user's code has made its own choice
            _skip_young_scans()
            gc.set_threshold(*before)


def _skip_young_scans() -> None:
    """Freezing and thawing moves every object to the oldest generation, unscanned. It would thaw a user's too."""
    if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
        gc.freeze()
        gc.unfreeze()
