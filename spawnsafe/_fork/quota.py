"""The memory that a container or a scheduler still allows this process."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

# By controller, for cgroup v2 and v1: the folder, the file with the limit, and what can't be reclaimed.
_LAYOUTS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_memory(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """The least that is left in this process's control group or any above it."""
    free = sys.maxsize
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, own = line.split(":", 2)
        if controller not in _LAYOUTS:
            continue
        folder, limit, counters = _LAYOUTS[controller]
        for level in (Path(own), *Path(own).parents):
            group = root / folder / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # not visible from here, or no limit
                used = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / limit).read_text()) - sum(int(used[name]) for name in counters))
    return free
