"""A mark that a rank hands down to every descendant, and that stays on them when they are orphaned.

Linux has ignored RLIMIT_LOCKS since 2.4, yet the limit passes through fork, exec and setsid, and another
process can read it. A process group would do as well, but would cut the ranks off from Ctrl-C and Ctrl-Z.
"""

from __future__ import annotations

import contextlib
import os
import resource

_RLIMIT_LOCKS = 10


def new() -> int:
    return 1 << 61 | int.from_bytes(os.urandom(7), "little")


def wear(mark: int) -> None:
    if hasattr(resource, "prlimit"):
        with contextlib.suppress(OSError, ValueError):  # a sandbox may refuse; then only live ranks' trees count
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def is_worn_by(pid: int, mark: int) -> bool:
    try:
        return hasattr(resource, "prlimit") and resource.prlimit(pid, _RLIMIT_LOCKS)[0] == mark
    except OSError:
        return False
