"""Lets a framework's integration spawn where the framework would fork and fail."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from spawnsafe._parent.launch import in_place_of_fork
from spawnsafe._platform import system


def fork_would_fail() -> bool:
    """True if forked ranks could not use their device or form a group. A mere hazard is no reason to switch."""
    if not system.HAS_FORK:
        return True
    from spawnsafe._fork import process

    return any(blocker.kind in ("accelerator", "process-group") for blocker in process.blockers(asked_for=True))


@contextlib.contextmanager
def spawning_as_fork() -> Iterator[None]:
    """Give the ranks that this block spawns what fork would have: the parent's state, and their own tensors."""
    token = in_place_of_fork.set(True)
    try:
        yield
    finally:
        in_place_of_fork.reset(token)
