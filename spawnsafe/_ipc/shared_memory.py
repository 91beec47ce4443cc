"""Moves CPU storages to shared memory, in place. On Linux that is anonymous memory, and not /dev/shm.

torch holds a descriptor for each storage. When that would be too many, they become parts of one block.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from spawnsafe._base.inspection import is_storage
from spawnsafe._ipc import limits
from spawnsafe._platform import anonymous_memory
from spawnsafe._upstream import mp_internals, torch_internals

# multiprocessing's fork server takes about 250 descriptors for each child.
_FORKSERVER_STORAGES = 200
# The storages of many small messages go in one block of this size. A block lives as long as any part of it.
_MESSAGE_BLOCK = 1 << 24


def share(attachments: list[Any], nprocs: int, start_method: str) -> None:
    """Share the CPU storages among the attachments of a payload."""
    if not (storages := _unshared(attachments)):
        return
    from torch.multiprocessing import get_sharing_strategy

    many = limits.are_too_many(storages, nprocs) or (
        start_method == "forkserver" and len(storages) > _FORKSERVER_STORAGES
    )
    # Under the other strategy, torch would move a storage that has a descriptor on to /dev/shm.
    if many or (anonymous_memory.is_available() and get_sharing_strategy() != "file_descriptor"):
        _Blocks(0).share(storages)
        return
    for storage in storages:
        if anonymous_memory.is_available():
            _move(storage, block := _new_block(storage.nbytes()), block, 0)
        else:
            storage.share_memory_()


def share_for_message(storages: list[Any]) -> None:
    """Share the storages of a message, unless torch's reducer does that as well on this system."""
    if anonymous_memory.is_available():
        _message_blocks(os.getpid()).share(storages)


def _unshared(things: list[Any]) -> list[Any]:
    return [s for s in filter(is_storage, things) if s.device.type == "cpu" and s.nbytes() and not s.is_shared()]


class _Blocks:
    """Fills blocks of at least some size, one after the other."""

    def __init__(self, least: int) -> None:
        self._least, self._used, self._lock = least, 0, threading.RLock()
        self._latest: Callable[[], Any] = lambda: None

    def share(self, storages: list[Any]) -> None:
        with self._lock:
            storages, block = _unshared(storages), self._latest()
            sizes = [storage.nbytes() + -storage.nbytes() % limits.ALIGNMENT for storage in storages]
            if storages and (block is None or self._used + sum(sizes) > block.nbytes()):
                block = _new_block(max(sum(sizes), self._least))
                self._latest, self._used = torch_internals.weak_storage(block), 0
            for storage, size in zip(storages, sizes, strict=True):
                _move(storage, block[self._used : self._used + storage.nbytes()], block, self._used)
                _mark_part(storage, block, self._used)
                self._used += size


@functools.lru_cache(maxsize=1)
def _message_blocks(pid: int) -> _Blocks:
    return _Blocks(_MESSAGE_BLOCK)


def _new_block(size: int) -> Any:
    if not anonymous_memory.is_available():
        return torch_internals.new_shared_storage(size)
    with anonymous_memory.allocating(size):
        fd = anonymous_memory.create(size)
    try:
        return torch_internals.storage_in_file(fd, size)
    finally:
        os.close(fd)


def _move(storage: Any, destination: Any, block: Any, offset: int) -> None:
    if anonymous_memory.is_available():
        with anonymous_memory.allocating(storage.nbytes()):
            anonymous_memory.reserve(torch_internals.storage_descriptor(block), offset, storage.nbytes())
    destination.copy_(storage)
    torch_internals.move_storage(storage, destination)


def _part_of_block(block: Any, offset: int, size: int) -> Any:
    return _mark_part(block[offset : offset + size], block, offset)


def _mark_part(storage: Any, block: Any, offset: int) -> Any:
    """Record where a storage lies. Otherwise torch would share it again, and so cut it off from other processes."""
    _register_reducer()
    vars(storage).update(spawnsafe_place=(block, offset), is_shared=_always_true, share_memory_=weakref.ref(storage))
    return storage


def _always_true() -> bool:
    return True


@functools.cache
def _register_reducer() -> None:
    import torch

    reducers = mp_internals.forking_reducers()
    reducers[torch.UntypedStorage] = functools.partial(_reduce, reducers[torch.UntypedStorage])


def _reduce(stock: Callable[[Any], Any], storage: Any) -> Any:
    if "spawnsafe_is_block" in vars(storage):
        return torch_internals.reduce_by_descriptor(storage)
    block, offset = vars(storage).get("spawnsafe_place", (None, 0))
    if block is None or storage.data_ptr() != block.data_ptr() + offset:  # a storage moves when it grows
        return stock(storage)
    if anonymous_memory.is_available():
        vars(block)["spawnsafe_is_block"] = True
    return _part_of_block, (block, offset, storage.nbytes())
