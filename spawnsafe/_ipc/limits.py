"""Checks that shared memory and the limit on open files have room for a payload, before anything moves."""

from __future__ import annotations

import mmap
import shutil
from typing import Any

from spawnsafe._base.inspection import is_storage
from spawnsafe._pickling.pack import Payload
from spawnsafe._platform import system
from spawnsafe._report import sizes, text
from spawnsafe._report.finding import Finding
from spawnsafe._upstream import torch_internals

# Of buffers and storages that share a block of memory: what torch gives its own, for vector instructions.
ALIGNMENT = 64
_DESCRIPTORS_PER_RANK = 4
_DESCRIPTORS_PER_LAUNCH = 24
# Each separately shared storage is a mapping too, and Linux allows a process 65,530 by default.
_MOST_SEPARATE_STORAGES = 20_000


def unshared_storages(attachments: list[Any]) -> list[Any]:
    """Return the CPU storages that sending would move to shared memory."""
    storages = filter(is_storage, attachments)
    return [s for s in storages if s.device.type == "cpu" and s.nbytes() and not s.is_shared()]


def are_too_many(storages: list[Any], nprocs: int) -> bool:
    """True if a descriptor for each storage, as torch has it, would leave the program too few."""
    if not storages:
        return False
    spare = system.descriptor_limit() - system.open_descriptors() - _launch_descriptors(nprocs)
    return len(storages) > min(spare // 2, _MOST_SEPARATE_STORAGES)


def shortages(payload: Payload, nprocs: int) -> list[Finding]:
    storages = unshared_storages(payload.attachments)
    found = [_memory_shortage(payload, storages), _descriptors_shortage(nprocs), _mappings_shortage(storages)]
    return [finding for finding in found if finding is not None]


def _memory_shortage(payload: Payload, storages: list[Any]) -> Finding | None:
    if not storages or system.SHARED_MEMORY_FOLDER is None:
        return None
    unit = ALIGNMENT if are_too_many(storages, 1) and torch_internals.can_move_storage() else mmap.PAGESIZE
    need = sum(storage.nbytes() + -storage.nbytes() % unit for storage in storages)
    usage = shutil.disk_usage(system.SHARED_MEMORY_FOLDER)
    if need <= usage.free or not usage.total:  # a tmpfs without a size reports none
        return None
    largest = ", ".join(f"{f.path} ({text.size(f.size)})" for f in sizes.largest_storages(payload, storages))
    gigabytes = 2 * (usage.used + need) // 10**9 + 1
    return Finding(
        "shared-memory",
        system.SHARED_MEMORY_FOLDER,
        reason=f"Sharing the tensors needs {text.size(need)}, and {text.size(usage.free)} is free. Largest: {largest}.",
        fix=f"Give it more room: docker run --shm-size={gigabytes}g\n"
        "On Kubernetes, mount an emptyDir with `medium: Memory` there. Or build the tensors in the ranks.",
        size=need,
    )


def _descriptors_shortage(nprocs: int) -> Finding | None:
    need, limit, used = _launch_descriptors(nprocs), system.descriptor_limit(), system.open_descriptors()
    if used + need <= limit:
        return None
    wanted = max(4096, 2 * (used + need))
    return Finding(
        "open-files",
        "the limit on open files",
        reason=f"The launch needs {need:,} descriptors, and {max(0, limit - used):,} of {limit:,} are free.",
        fix=f"Raise the limit: ulimit -n {wanted}, or docker run --ulimit nofile={wanted}",
    )


def _mappings_shortage(storages: list[Any]) -> Finding | None:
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
