"""A payload in one file: the stream, then each large buffer, aligned so that a reader can map it."""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from spawnsafe._pickling.inspection import is_storage

if TYPE_CHECKING:
    from spawnsafe._pickling.pack import Payload

# Of buffers and storages that share a block of memory: what torch gives its own, for vector instructions.
ALIGNMENT = 64


class Buffer(NamedTuple):
    span: range


class StorageCopy(NamedTuple):
    span: range
    device: str


def write(payload: Payload, file: IO[bytes], copy_storages: bool) -> list[Any]:
    """Return the attachments, with a place in the file for each one that went there."""
    file.write(payload.stream.getbuffer())
    attachments = []
    for thing in payload.attachments:
        if type(thing) is pickle.PickleBuffer:
            thing = Buffer(append(file, thing.raw()))
        elif copy_storages and is_storage(thing):
            host = thing.cpu()
            memory = (ctypes.c_char * host.nbytes()).from_address(host.data_ptr()) if host.nbytes() else b""
            thing = StorageCopy(append(file, memoryview(memory)), str(thing.device))
        attachments.append(thing)
    file.flush()
    return attachments


def append(file: IO[bytes], data: memoryview) -> range:
    file.seek(0, os.SEEK_END)
    file.write(bytes(-file.tell() % ALIGNMENT))
    start = file.tell()
    file.write(data)
    return range(start, start + data.nbytes)


def open_map(descriptor: int) -> mmap.mmap:
    """Copy-on-write: readers share the pages until one writes, and then only it sees the change."""
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)


def resolve(attachments: list[Any], mapped: mmap.mmap, copy: bool) -> list[Any]:
    """Undo `write`. Without `copy`, buffers are views, which keep the map and its descriptor open."""
    return [_resolve(thing, mapped, copy) if type(thing) in (Buffer, StorageCopy) else thing for thing in attachments]


def _resolve(place: Buffer | StorageCopy, mapped: mmap.mmap, copy: bool) -> Any:
    view = memoryview(mapped)[place.span.start : place.span.stop]
    if isinstance(place, Buffer):
        return bytearray(view) if copy else view
    import torch

    data = torch.frombuffer(view, dtype=torch.uint8) if view.nbytes else torch.empty(0, dtype=torch.uint8)
    return data.to(place.device, copy=True).untyped_storage()
