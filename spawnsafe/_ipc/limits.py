"""Checks that the limit on open files has room for a launch, before anything moves."""

from __future__ import annotations

from typing import Any

from spawnsafe._platform import system
from spawnsafe._report.finding import Finding

# Of buffers and storages that share a block of memory: what torch gives its own, for vector instructions.
ALIGNMENT = 64
_DESCRIPTORS_PER_RANK = 4
_DESCRIPTORS_PER_LAUNCH = 24
# Each separately shared storage is a mapping too, and Linux allows a process 65,530 by default.
_MOST_SEPARATE_STORAGES = 20_000


def are_too_many(storages: list[Any], nprocs: int) -> bool:
    """True if a descriptor for each storage, as torch has it, would leave the program too few."""
    if not storages:
        return False
    spare = system.descriptor_limit() - system.open_descriptors() - _launch_descriptors(nprocs)
    return len(storages) > min(spare // 2, _MOST_SEPARATE_STORAGES)


def shortages(nprocs: int) -> list[Finding]:
    need, limit, used = _launch_descriptors(nprocs), system.descriptor_limit(), system.open_descriptors()
    if used + need <= limit:
        return []
    wanted = max(4096, 2 * (used + need))
    reason = f"The launch needs {need:,} descriptors, and {max(0, limit - used):,} of {limit:,} are free."
    fix = f"Raise the limit: ulimit -n {wanted}, or docker run --ulimit nofile={wanted}"
    return [Finding("open-files", "the limit on open files", reason=reason, fix=fix)]


def _launch_descriptors(nprocs: int) -> int:
    return _DESCRIPTORS_PER_LAUNCH + _DESCRIPTORS_PER_RANK * nprocs
