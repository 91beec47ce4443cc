"""Many storages in one block of shared memory, for when a descriptor for each would be too many."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from spawnsafe import _upstream

_ALIGNMENT = 64


def gather(storages: list[Any]) -> None:
    """Move the storages, in place, into one shared block."""
    sizes = [storage.nbytes() + -storage.nbytes() % _ALIGNMENT for storage in storages]
    arena, offset = _upstream.new_shared_storage(sum(sizes)), 0
    for storage, size in zip(storages, sizes, strict=True):
        room = arena[offset : offset + storage.nbytes()]
        room.copy_(storage)
        _upstream.move_storage(storage, room)
        _settle(storage, arena, offset)
        offset += size


def _piece(arena: Any, offset: int, size: int) -> Any:
    return _settle(arena[offset : offset + size], arena, offset)


def _settle(storage: Any, arena: Any, offset: int) -> Any:
    """torch takes a slice of a shared block for private memory, and would move it out to share it again."""
    _teach_multiprocessing()
    vars(storage).update(spawnsafe_place=(arena, offset), is_shared=_yes, share_memory_=weakref.ref(storage))
    return storage


def _yes() -> bool:
    return True


@functools.cache
def _teach_multiprocessing() -> None:
    import torch

    reducers = _upstream.forking_reducers()
    reducers[torch.UntypedStorage] = functools.partial(_reduce, reducers[torch.UntypedStorage])


def _reduce(stock: Callable[[Any], Any], storage: Any) -> Any:
    place = vars(storage).get("spawnsafe_place")
    return stock(storage) if place is None else (_piece, (*place, storage.nbytes()))
