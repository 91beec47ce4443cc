"""Moves CPU storages to shared memory.

torch holds a descriptor for each storage. When that would be too many, they move into one block of shared memory.
A torch that can't repoint a storage shares each by file name instead.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from spawnsafe._ipc import limits
from spawnsafe._pickling.converter import Call
from spawnsafe._upstream import mp_internals, torch_internals

_BY_NAME = "by name"
# multiprocessing's fork server takes about 250 descriptors for each child.
_FORKSERVER_STORAGES = 200


def share(attachments: list[Any], nprocs: int, start_method: str) -> None:
    """Share the CPU storages among the attachments, in place, unless torch's reducer will do so later."""
    storages = limits.unshared_storages(attachments)
    if limits.are_too_many(storages, nprocs) or (start_method == "forkserver" and len(storages) > _FORKSERVER_STORAGES):
        _share_without_descriptors(storages)
    elif start_method == "fork":
        for storage in storages:
            storage.share_memory_()


def _share_without_descriptors(storages: list[Any]) -> None:
    if not torch_internals.can_move_storage():
        with _sharing_by_name():
            for storage in storages:
                _mark_shared(storage.share_memory_(), _BY_NAME)
        return
    sizes = [storage.nbytes() + -storage.nbytes() % limits.ALIGNMENT for storage in storages]
    block, offset = torch_internals.new_shared_storage(sum(sizes)), 0
    for storage, size in zip(storages, sizes, strict=True):
        part = block[offset : offset + storage.nbytes()]
        part.copy_(storage)
        torch_internals.move_storage(storage, part)
        _mark_shared(storage, (block, offset))
        offset += size


def _part_of_block(block: Any, offset: int, size: int) -> Any:
    return _mark_shared(block[offset : offset + size], (block, offset))


def _mark_shared(storage: Any, place: object) -> Any:
    """Record where a storage lies. Otherwise torch would share it again, and so cut it off from other processes."""
    _register_reducer()
    vars(storage).update(spawnsafe_place=place, is_shared=_always_true, share_memory_=weakref.ref(storage))
    return storage


def _always_true() -> bool:
    return True


@functools.cache
def _register_reducer() -> None:
    import torch

    reducers = mp_internals.forking_reducers()
    reducers[torch.UntypedStorage] = functools.partial(_reduce, reducers[torch.UntypedStorage])


def _reduce(stock: Callable[[Any], Any], storage: Any) -> Any:
    place = vars(storage).get("spawnsafe_place")
    if place is None:
        return stock(storage)
    if place != _BY_NAME:
        return _part_of_block, (*place, storage.nbytes())
    with _sharing_by_name():
        rebuild, args = stock(storage)
    return _mark_shared, (Call(rebuild, *args), place)


@contextlib.contextmanager
def _sharing_by_name() -> Iterator[None]:
    from torch import multiprocessing

    before = multiprocessing.get_sharing_strategy()
    multiprocessing.set_sharing_strategy("file_system")
    try:
        yield
    finally:
        multiprocessing.set_sharing_strategy(before)
