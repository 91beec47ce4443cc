"""Sends memory that is mapped from a file as a place in that file, for the receiver to map too."""

from __future__ import annotations

import bisect
import mmap
import os
import weakref
from dataclasses import dataclass, field
from multiprocessing import reduction
from typing import Any

from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._platform import open_files

# This many files of a payload travel as descriptors, so that the sender may delete them as soon as it has launched.
_FILES_BY_DESCRIPTOR = 16
# Each map costs the receiver a descriptor. After this many, copy-on-write views that don't overlap share a map.
_SEPARATE_MAPS = 64


class FileMap(mmap.mmap):
    """A received map. Unlike a plain one, it tells what it shows and how."""

    path: str
    start: int
    access: int


@dataclass
class _SharedMap:
    """One map of the receiver's that several views use, and the sorted bounds of those views."""

    call: Call
    bounds: list[int] = field(default_factory=list)

    def claim(self, start: int, stop: int) -> bool:
        index = bisect.bisect_right(self.bounds, start)
        is_free = index % 2 == 0 and (index == len(self.bounds) or stop <= self.bounds[index])
        if is_free:
            self.bounds[index:index] = start, stop
        return is_free


@dataclass
class Mapper:
    """The files and maps of one pickling pass."""

    converter: Converter
    files: dict[str, Call] = field(default_factory=dict)
    shared: dict[tuple[str, range, int], _SharedMap] = field(default_factory=dict)
    separate: int = 0

    @staticmethod
    def of(converter: Converter) -> Mapper:
        return converter.once(Mapper, lambda: Mapper(converter))

    def view(self, path: str, whole: range, part: range, access: int) -> tuple[Call, int] | None:
        """Return what loads as a `FileMap` with the bytes `part` of a file, and their offset in that map.

        `whole` is what the sender has mapped. None means that the bytes must be copied.
        """
        if access == mmap.ACCESS_COPY and self.separate < _SEPARATE_MAPS:
            self.separate += 1
            return self.map(path, part, access), part.start % mmap.ALLOCATIONGRANULARITY
        if (key := (path, whole, access)) not in self.shared:
            self.shared[key] = _SharedMap(self.map(path, whole, access))
        # Pickle gives each array its own copy, so a write to one must not show in another.
        if access == mmap.ACCESS_COPY and not self.shared[key].claim(part.start, part.stop):
            return None
        return self.shared[key].call, part.start - whole.start + whole.start % mmap.ALLOCATIONGRANULARITY

    def map(self, path: str, part: range, access: int, cls: type = FileMap) -> Call:
        """Return what loads as a map from the last page boundary before `part` to its end."""
        start = part.start - part.start % mmap.ALLOCATIONGRANULARITY
        if os.path.getsize(path) < part.stop:
            raise reopening.FileGone(path)
        source = reopening.same_file(path) if access == mmap.ACCESS_WRITE else self._file(path)
        return Call(_map, cls, source, path, start, part.stop - start, access)

    def _file(self, path: str) -> Call:
        if path not in self.files:
            with open(path, "rb") as file:
                has_room = len(self.files) < _FILES_BY_DESCRIPTOR and self.converter.destination.is_child
                duplicate = getattr(reduction, "DupFd", None) if has_room else None
                self.files[path] = (
                    Call(_Descriptor, duplicate(file.fileno())) if duplicate else reopening.same_file(path)
                )
        return self.files[path]


def place_of(memory: mmap.mmap, converter: Converter) -> tuple[str, range] | None:
    """Return the file that a map shows, and which bytes of it. Raise `FileGone` if that file has no name any more."""
    if (found := reopening.files_in_use(converter).start_of(memory)) is None:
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
    return is_copy and reopening.files_in_use(converter).is_unwritten(open_files.address_of(memory), len(memory))


class _Descriptor:
    """A received descriptor, which is closed when the load is over."""

    def __init__(self, received: Any) -> None:
        self.number: int = received.detach()
        weakref.finalize(self, os.close, self.number)


def _map(cls: Any, source: _Descriptor | str, path: str, start: int, size: int, access: int) -> mmap.mmap:
    options = open_files.copy_on_write_options() if access == mmap.ACCESS_COPY else {"access": access}
    if isinstance(source, _Descriptor):
        memory = mmap.mmap.__new__(cls, source.number, size, offset=start, **options)
    else:
        with open(source, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
            memory = mmap.mmap.__new__(cls, file.fileno(), size, offset=start, **options)
    if cls is FileMap:
        memory.path, memory.start, memory.access = path, start, access
    return memory
