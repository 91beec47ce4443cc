"""Gives every child of a job the same hash seed, so that they agree on the order of a set of strings."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_VARIABLE = "PYTHONHASHSEED"
_seed = str(int.from_bytes(os.urandom(4), "little"))
_starting: list[None] = []  # one for each thread that is starting a process


@contextlib.contextmanager
def for_new_process() -> Iterator[str | None]:
    """Set the variable for a process that starts in this block, and give what that must pass to `adopt`."""
    if _VARIABLE in os.environ:
        yield None
        return
    _starting.append(None)
    os.putenv(_VARIABLE, _seed)  # `os.environ` stays as it is, since another thread may be reading it
    try:
        yield _seed
    finally:
        _starting.pop()
        if not _starting:
            os.unsetenv(_VARIABLE)


def adopt(seed: str | None) -> None:
    """Keep the seed for this process's children, and hide the variable from the program."""
    global _seed
    if seed is not None:
        _seed = seed
        os.environ.pop(_VARIABLE, None)
