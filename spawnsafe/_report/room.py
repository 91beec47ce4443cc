"""Whether shared memory and the limit on open files have room for a payload, asked before anything moves."""

from __future__ import annotations

import mmap
import os
import resource
import shutil
import sys
from typing import Any

from spawnsafe._pickling.inspection import is_storage
from spawnsafe._pickling.pack import Payload
from spawnsafe._pickling.parcel import ALIGNMENT
from spawnsafe._report import sizes, text
from spawnsafe._report.report import Finding
from spawnsafe._upstream import torch_internals

SHARED_MEMORY = "/dev/shm"
_DESCRIPTORS_PER_RANK = 4
_DESCRIPTORS_PER_LAUNCH = 24
# Each separately shared storage is a mapping too, and Linux allows a process 65,530 by default.
_MOST_SEPARATE_STORAGES = 20_000


def unshared(payload: Payload) -> list[Any]:
    """The CPU storages that sending would move to shared memory."""
    storages = filter(is_storage, payload.attachments)
    return [s for s in storages if s.device.type == "cpu" and s.nbytes() and not s.is_shared()]


def is_crowded(storages: list[Any], nprocs: int) -> bool:
    """Whether a descriptor for each storage, as torch has it, would leave the program too few."""
    if not storages:
        return False
    spare = descriptor_limit() - _open_descriptors() - _launch_descriptors(nprocs)
    return len(storages) > min(spare // 2, _MOST_SEPARATE_STORAGES)


def shortages(payload: Payload, nprocs: int) -> list[Finding]:
    storages = unshared(payload)
    found = [_memory(payload, storages), _descriptors(nprocs), _mappings(storages)]
    return [finding for finding in found if finding is not None]


def descriptor_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def _memory(payload: Payload, storages: list[Any]) -> Finding | None:
    if not storages or not os.path.isdir(SHARED_MEMORY):
        return None
    unit = ALIGNMENT if is_crowded(storages, 1) and torch_internals.can_move_storage() else mmap.PAGESIZE
    need = sum(storage.nbytes() + -storage.nbytes() % unit for storage in storages)
    usage = shutil.disk_usage(SHARED_MEMORY)
    if need <= usage.free or not usage.total:  # a tmpfs without a size reports none
        return None
    largest = ", ".join(f"{f.path} ({text.size(f.size)})" for f in sizes.largest_storages(payload, storages))
    gigabytes = 2 * (usage.used + need) // 10**9 + 1
    return Finding(
        "shared-memory",
        SHARED_MEMORY,
        reason=f"Sharing the tensors needs {text.size(need)}, and {text.size(usage.free)} is free. Largest: {largest}.",
        fix=f"Give it more room: docker run --shm-size={gigabytes}g\n"
        "On Kubernetes, mount an emptyDir with `medium: Memory` there. Or build the tensors in the ranks.",
        size=need,
    )


def _descriptors(nprocs: int) -> Finding | None:
    need, limit, used = _launch_descriptors(nprocs), descriptor_limit(), _open_descriptors()
    if used + need <= limit:
        return None
    wanted = max(4096, 2 * (used + need))
    return Finding(
        "open-files",
        "the limit on open files",
        reason=f"The launch needs {need:,} descriptors, and {max(0, limit - used):,} of {limit:,} are free.",
        fix=f"Raise the limit: ulimit -n {wanted}, or docker run --ulimit nofile={wanted}",
    )


def _mappings(storages: list[Any]) -> Finding | None:
    if len(storages) <= 3 * _MOST_SEPARATE_STORAGES or torch_internals.can_move_storage():
        return None
    return Finding(
        "open-files",
        "the limit on mappings",
        reason=f"This torch shares each of the {len(storages):,} tensors separately, which is too many.",
        fix="Upgrade torch, or make the tensors views of a few large ones: torch.cat(tensors).split(sizes)",
    )


def _launch_descriptors(nprocs: int) -> int:
    return _DESCRIPTORS_PER_LAUNCH + _DESCRIPTORS_PER_RANK * nprocs


def _open_descriptors() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:  # not even one to list them with
        return descriptor_limit()
