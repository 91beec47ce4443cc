"""Finds the memory that this process shares with another because of a fork. Only Linux tells."""

from __future__ import annotations

import contextlib


def shared_by_fork() -> set[int]:
    """Return where the shared maps begin that the parent or a descendant has too, at the same address."""
    import psutil

    me = psutil.Process()
    others = (me.ppid(), *(child.pid for child in me.children(recursive=True)))
    lines = _shared_maps(me.pid) & set().union(*map(_shared_maps, others))
    return {int(line.partition(b"-")[0], 16) for line in lines}


def _shared_maps(pid: int) -> set[bytes]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        return {line for line in maps if b" rw-s " in line}
    return set()  # it has ended, or runs another user's program
