"""Sharing many storages, for when a descriptor for each would be too many.

They move into one block of shared memory. A torch that can't repoint a storage shares each by file name.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.parcel import ALIGNMENT
from spawnsafe._upstream import mp_internals, torch_internals

_BY_NAME = "by name"


def gather(storages: list[Any]) -> None:
    """Move the storages to shared memory, in place."""
    if not torch_internals.can_move_storage():
        with _sharing_by_name():
            for storage in storages:
                _settle(storage.share_memory_(), _BY_NAME)
        return
    sizes = [storage.nbytes() + -storage.nbytes() % ALIGNMENT for storage in storages]
    arena, offset = torch_internals.new_shared_storage(sum(sizes)), 0
    for storage, size in zip(storages, sizes, strict=True):
        room = arena[offset : offset + storage.nbytes()]
        room.copy_(storage)
        torch_internals.move_storage(storage, room)
        _settle(storage, (arena, offset))
        offset += size


def _piece(arena: Any, offset: int, size: int) -> Any:
    return _settle(arena[offset : offset + size], (arena, offset))


def _settle(storage: Any, place: object) -> Any:
    """Left to itself, torch would share the storage again its own way, and so cut it off from the others."""
    _teach_multiprocessing()
    vars(storage).update(spawnsafe_place=place, is_shared=_yes, share_memory_=weakref.ref(storage))
    return storage


def _yes() -> bool:
    return True


@functools.cache
def _teach_multiprocessing() -> None:
    import torch

    reducers = mp_internals.forking_reducers()
    reducers[torch.UntypedStorage] = functools.partial(_reduce, reducers[torch.UntypedStorage])


def _reduce(stock: Callable[[Any], Any], storage: Any) -> Any:
    place = vars(storage).get("spawnsafe_place")
    if place is None:
        return stock(storage)
    if place != _BY_NAME:
        return _piece, (*place, storage.nbytes())
    with _sharing_by_name():
        rebuild, args = stock(storage)
    return _settle, (Call(rebuild, *args), place)


@contextlib.contextmanager
def _sharing_by_name() -> Iterator[None]:
    from torch import multiprocessing

    before = multiprocessing.get_sharing_strategy()
    multiprocessing.set_sharing_strategy("file_system")
    try:
        yield
    finally:
        multiprocessing.set_sharing_strategy(before)
