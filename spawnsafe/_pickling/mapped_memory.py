"""Sends memory that is shared, or mapped from a file, as a place that the receiver maps too."""

from __future__ import annotations

import bisect
import ctypes
import functools
import gc
import mmap
import os
import sys
import weakref
from dataclasses import dataclass, field
from multiprocessing import heap, reduction
from multiprocessing.shared_memory import SharedMemory
from typing import Any

from spawnsafe._base.inspection import is_storage
from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._platform import anonymous_memory, open_files
from spawnsafe._platform.open_files import MappedByte, address_of
from spawnsafe._upstream import python_internals, torch_internals

# This many files of a payload travel as descriptors, so that the sender may delete them as soon as it has launched.
_FILES_BY_DESCRIPTOR = 16
# Each map costs the receiver a descriptor. After this many, copy-on-write views that don't overlap share a map.
_SEPARATE_MAPS = 64


class FileMap(mmap.mmap):
    """A received map. Unlike a plain one, it tells what it shows and how."""

    path: str | None
    start: int
    access: int


@dataclass
class _CommonMap:
    """One map of the receiver's that several views use, and the sorted bounds of those views."""

    call: Call
    bounds: list[int] = field(default_factory=list)

    def claim(self, start: int, stop: int) -> bool:
        index = bisect.bisect_right(self.bounds, start)
        is_free = index % 2 == 0 and (index == len(self.bounds) or stop <= self.bounds[index])
        if is_free:
            self.bounds[index:index] = start, stop
        return is_free


def shared_buffer(address: int, size: int, converter: Converter) -> Call | None:
    """Return what loads as a writable memoryview of this same memory, or None if the child should get a copy.

    That is so for private memory, and for any under torch's start. Shared memory that a child can't map is a culprit.
    """
    if not converter.start.has_parents_state or not converter.destination.is_child or not size:
        return None
    found = Mapper.of(converter).shared_view(address)
    return found and Call(part_of, *found, size)


def part_of(memory: Any, offset: int, size: int) -> memoryview:
    return memoryview(memory).cast("B")[offset : offset + size]


class Mapper:
    """The files and maps of one pickling pass."""

    def __init__(self, converter: Converter) -> None:
        self._in_use, self._for_child = reopening.files_in_use(converter), converter.destination.is_child
        self._files: dict[tuple[str, bool], Call] = {}
        self._common: dict[tuple[str, range, int], _CommonMap] = {}
        self._shared: dict[object, Call | None] = {}
        self._separate = 0

    @staticmethod
    def of(converter: Converter) -> Mapper:
        return converter.once(Mapper, lambda: Mapper(converter))

    def view(self, path: str, whole: range, part: range, access: int) -> tuple[Call, int] | None:
        """Return what loads as an unshared `FileMap` with the bytes `part` of a file, and their offset in it.

        `whole` is what the sender has mapped. None means that the bytes must be copied.
        """
        if access == mmap.ACCESS_COPY and self._separate < _SEPARATE_MAPS:
            self._separate += 1
            return self.map(path, part, access), part.start % mmap.ALLOCATIONGRANULARITY
        if (key := (path, whole, access)) not in self._common:
            self._common[key] = _CommonMap(self.map(path, whole, access))
        # Pickle gives each array its own copy, so a write to one must not show in another.
        if access == mmap.ACCESS_COPY and not self._common[key].claim(part.start, part.stop):
            return None
        return self._common[key].call, part.start - whole.start + whole.start % mmap.ALLOCATIONGRANULARITY

    def map(self, path: str, part: range, access: int, cls: type = FileMap) -> Call:
        """Return what loads as a map from the last page boundary before `part` to its end."""
        start = part.start - part.start % mmap.ALLOCATIONGRANULARITY
        if os.path.getsize(path) < part.stop:
            raise reopening.FileGone(path)
        return Call(_map, cls, self._file(path, access == mmap.ACCESS_WRITE), path, start, part.stop - start, access)

    def shared_view(self, address: int) -> tuple[Call, int] | None:
        """Return what loads as a buffer with the memory at an address, and its offset there. None if it is private."""
        if open_files.IS_COMPLETE:
            place = self._in_use.mapped_at(address)
            # What a driver has mapped, such as CUDA's pinned memory, looks shared and is meant for this process.
            if place is None or not place.is_shared or (place.is_of_device and not self._owner_at(address)):
                return None
        elif (owned := self._owner_at(address)) is None:
            return None
        elif not isinstance(owned[0], mmap.mmap):
            return Call(_memory_of, owned[0]), owned[1]
        elif open_files.access_of(owned[0]) in ("READ", "COPY"):
            return None
        elif (place := self._in_use.start_of(owned[0])) and place.is_shared:
            place = place._replace(offset=place.offset + owned[1])
        else:
            raise Unsendable("shared-memory")
        if (key := (place.file, place.inode)) not in self._shared:
            # A received batch lies in a worker's buffer, but nobody else sees it, and no descriptor is kept for it.
            is_batch = place.file.path.endswith(anonymous_memory.NAME) and not self._in_use.writable_descriptor(place)
            self._shared[key] = None if is_batch else self.map_shared(address, place)
        return None if (memory := self._shared[key]) is None else (memory, place.offset)

    def map_shared(self, address: int, place: MappedByte, size: int = 0, cls: type = FileMap) -> Call:
        """Return what loads as a writable map of `size` bytes from the place that an address shows, or of its file."""
        path, start = place.file.path, place.offset if size else 0
        if place.is_anonymous:
            place = self._give_a_file(address, place)
        if not place.file.is_deleted and os.path.isfile(path):
            return self.map(path, range(start, start + (size or os.path.getsize(path))), mmap.ACCESS_WRITE, cls)
        if not place.inode or (descriptor := self._in_use.writable_descriptor(place)) is None:
            raise Unsendable("shared-memory")
        return Call(_map, cls, _send_descriptor(descriptor), None, start, size, mmap.ACCESS_WRITE)

    def _give_a_file(self, address: int, place: MappedByte) -> MappedByte:
        """Move an anonymous map, which only a fork hands on, into a file. That would part it from a forked process."""
        owned = self._owner_at(address)
        if owned and not open_files.is_mapped_elsewhere(place):
            open_files.move_to_file(owned[0])
            self._in_use.refresh()
        return self._in_use.mapped_at(address) or place

    def _owner_at(self, address: int) -> tuple[Any, int] | None:
        """Return the object whose memory holds an address, and the offset there."""
        index = bisect.bisect(self._owners, address, key=lambda owned: owned[0]) - 1
        if index < 0 or address >= self._owners[index][1]:
            return None
        return self._owners[index][2], address - self._owners[index][0]

    @functools.cached_property
    def _owners(self) -> list[tuple[int, int, Any]]:
        """Each map, by its addresses. Where the system lists none, also the shared memory that pickles by itself."""
        kinds: list[type] = [mmap.mmap, *mmap.mmap.__subclasses__()]
        if not open_files.IS_COMPLETE:
            kinds += heap.Arena, SharedMemory, getattr(sys.modules.get("torch"), "UntypedStorage", SharedMemory)
        with python_internals.gc_unfrozen():
            owners = [owner for owner in gc.get_referrers(*kinds) if type(owner) in kinds]
        # An arena comes after its own map, so that it is the one found.
        owners.sort(key=lambda owner: not isinstance(owner, mmap.mmap))
        return sorted(((*span, owner) for owner in owners if (span := _span(owner))), key=lambda owned: owned[0])

    def _file(self, path: str, writable: bool) -> Call:
        if (path, writable) not in self._files:
            has_room = len(self._files) < _FILES_BY_DESCRIPTOR and self._for_child
            if has_room and open_files.IS_COMPLETE and not self._in_use.is_locked(path):  # only Linux lists locks
                with open(path, "r+b" if writable else "rb") as file:
                    self._files[path, writable] = _send_descriptor(file.fileno())
            else:
                self._files[path, writable] = reopening.same_file(path)
        return self._files[path, writable]


def _span(owner: Any) -> tuple[int, int] | None:
    """Return the first address of a map or of shared memory, and the one past its last, unless it is closed."""
    memory: Any
    if is_storage(owner):
        is_shared = owner.device.type == "cpu" and owner.is_shared() and not owner.filename
        memory = torch_internals.storage_memory(owner) if is_shared else None
    else:
        memory = owner if isinstance(owner, mmap.mmap) else getattr(owner, "buf", getattr(owner, "buffer", None))
    if memory is None or getattr(memory, "closed", False):
        return None
    return address_of(memory), address_of(memory) + len(memory)


def _memory_of(owner: Any) -> Any:
    """Return a buffer that keeps its owner alive. A SharedMemory with views of its own could not close at exit."""
    start, stop = _span(owner) or (0, 0)
    memory: Any = (ctypes.c_char * (stop - start)).from_address(start)
    memory.owner = owner
    return memory


def place_of(memory: mmap.mmap, converter: Converter) -> tuple[str, range] | None:
    """Return the file that a map shows, and which bytes of it. Raise `FileGone` if that file has no name any more."""
    if (found := reopening.files_in_use(converter).start_of(memory)) is None or found.is_anonymous:
        return None
    if found.file.is_deleted or not os.path.isfile(found.file.path):
        raise reopening.FileGone(found.file.path)
    return found.file.path, range(found.offset, found.offset + len(memory))


def is_read_only(memory: mmap.mmap) -> bool:
    with memoryview(memory) as view:
        return view.readonly


def is_unwritten_copy(memory: mmap.mmap, converter: Converter) -> bool:
    """Return whether this is a received copy-on-write map that still equals its file, as in a rank with workers."""
    is_copy = isinstance(memory, FileMap) and memory.access == mmap.ACCESS_COPY
    return is_copy and reopening.files_in_use(converter).is_unwritten(address_of(memory), len(memory))


def _send_descriptor(descriptor: int) -> Call:
    duplicate = reduction.DupFd(descriptor)  # type: ignore[attr-defined, unused-ignore]
    return Call(_Descriptor, duplicate, reopening.identity(os.fstat(descriptor)))


class _Descriptor:
    """A received descriptor, which is closed when the load is over."""

    def __init__(self, received: Any, identity: tuple[int, int]) -> None:
        # The identity is only there so that the pickles of two files differ.
        self.number: int = received.detach()
        weakref.finalize(self, os.close, self.number)


def _map(cls: Any, source: _Descriptor | str, path: str | None, start: int, size: int, access: int) -> mmap.mmap:
    options = open_files.copy_on_write_options() if access == mmap.ACCESS_COPY else {"access": access}
    if isinstance(source, _Descriptor):
        memory = mmap.mmap.__new__(cls, source.number, size, offset=start, **options)
    else:
        with open(source, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
            memory = mmap.mmap.__new__(cls, file.fileno(), size, offset=start, **options)
    if cls is FileMap:
        memory.path, memory.start, memory.access = path, start, access
    return memory
