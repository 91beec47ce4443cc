"""Lets a framework's integration spawn where the framework would fork and fail."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from spawnsafe._base.options import Options, read_options
from spawnsafe._platform import system

in_place_of_fork: ContextVar[bool] = ContextVar("in_place_of_fork", default=False)


def launch_options(keywords: Any) -> Options:
    return dataclasses.replace(read_options(keywords), replaces_fork=in_place_of_fork.get())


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
