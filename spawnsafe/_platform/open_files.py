"""Which files this process has open or mapped, for objects that do not tell where their file is."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import stat
import sys
from typing import Any, NamedTuple

_DELETED = " (deleted)"
# Whether `OpenFiles` sees every descriptor and mapping. Elsewhere, a file that it lacks may be open all the same.
IS_COMPLETE = sys.platform == "linux" and os.path.exists("/proc/self/maps")


class OpenFile(NamedTuple):
    """`path` is where the file is now or, if it has been deleted or replaced, where it last was."""

    path: str
    is_deleted: bool = False


class MappedByte(NamedTuple):
    """The place in a file that an address shows."""

    file: OpenFile
    offset: int


class _MapFields(ctypes.Structure):
    """How CPython's `mmap` object begins. It has no method that tells its file or its offset."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("size", ctypes.c_ssize_t),
        ("position", ctypes.c_ssize_t),
        ("offset", ctypes.c_int64),
        ("exports", ctypes.c_ssize_t),
        ("descriptor", ctypes.c_int),  # on Windows, the start of the mapping's handle
        ("file_handle", ctypes.c_void_p),  # on Windows only
    )


class OpenFiles:
    """A view of this process at one moment. Each part is read when it is first needed."""

    @functools.cached_property
    def all(self) -> set[OpenFile]:
        if not IS_COMPLETE:
            import psutil

            return {OpenFile(os.path.realpath(file.path)) for file in psutil.Process().open_files()}
        return {*self._descriptors, *(_parse(fields[5]) for _, _, fields in self._mappings)}

    def may_be_written(self, path: str) -> bool:
        """Return False only if all descriptors that this process has on the file are known to be read-only."""
        if not IS_COMPLETE:
            return os.access(path, os.W_OK)
        numbers = self._descriptors.get(OpenFile(path), ())
        return any(os.lstat(f"/proc/self/fd/{number}").st_mode & stat.S_IWUSR for number in numbers)

    @functools.cached_property
    def locked_inodes(self) -> set[int]:
        """The files on which this process holds a POSIX lock. Closing any descriptor of such a file drops the lock."""
        with contextlib.suppress(OSError):
            locks = (line.split() for line in _lines("/proc/locks") if "POSIX" in line)
            return {int(lock[-3].rpartition(":")[2]) for lock in locks if lock[-4] == str(os.getpid())}
        return set()

    def start_of(self, memory: mmap.mmap) -> MappedByte | None:
        """Return the place in a file where a map begins, if it has a file."""
        fields, address = _MapFields.from_address(id(memory) + object.__basicsize__), address_of(memory)
        if (fields.address, fields.size, fields.position) == (address, len(memory), memory.tell()):
            if sys.platform == "win32":
                file = _file_of_handle(fields.file_handle)
            else:
                file = file_of_descriptor(fields.descriptor)
            if file is not None:
                return MappedByte(file, fields.offset)
        return self.mapped_at(address)

    def mapped_at(self, address: int) -> MappedByte | None:
        """Return the place in a file that an address shows. Only Linux tells."""
        index = bisect.bisect(self._mappings, address, key=lambda mapping: mapping[0]) - 1
        if index < 0 or address >= self._mappings[index][1]:
            return None
        start, _, fields = self._mappings[index]
        return MappedByte(_parse(fields[5]), int(fields[2], 16) + address - start)

    def is_unwritten(self, address: int, size: int) -> bool:
        """Return whether a copy-on-write mapping is known to have no page of its own."""
        return IS_COMPLETE and not any(start < address + size and address < end for start, end in self._written)

    @functools.cached_property
    def _descriptors(self) -> dict[OpenFile, list[int]]:
        found: dict[OpenFile, list[int]] = {}
        for number in map(int, os.listdir("/proc/self/fd")):
            if file := file_of_descriptor(number):
                found.setdefault(file, []).append(number)
        return found

    @functools.cached_property
    def _mappings(self) -> list[tuple[int, int, list[str]]]:
        # Linux shows shared memory that has no file as a map of /dev/zero.
        of_files = (line for line in _lines("/proc/self/maps") if " /" in line and " /dev/zero" not in line)
        lines = (line.split(maxsplit=5) for line in of_files)
        return [(*_addresses(fields[0]), fields) for fields in lines]

    @functools.cached_property
    def _written(self) -> list[tuple[int, int]]:
        found, span = [], (0, 0)
        for line in _lines("/proc/self/smaps"):
            first, second = [*line.split(maxsplit=2), ""][:2]
            if not first.endswith(":"):
                span = _addresses(first)
            elif first in ("Anonymous:", "Swap:") and second != "0":
                found.append(span)
        return found


def file_of_descriptor(descriptor: int) -> OpenFile | None:
    """Return the file that a descriptor is open on, if it is open on one."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            return _file_of_handle(msvcrt.get_osfhandle(descriptor))
        elif sys.platform == "darwin":
            import fcntl

            path = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
            return OpenFile(os.fsdecode(path), is_deleted=not os.fstat(descriptor).st_nlink)
        elif (target := os.readlink(f"/proc/self/fd/{descriptor}")).startswith("/"):
            return _parse(target)
    return None


def names_a_descriptor(path: str) -> bool:
    """Return whether a path means one of this process's descriptors, and so another file in another process."""
    return path.startswith(("/dev/fd/", "/dev/std", "/proc/"))


def copy_on_write_options() -> dict[str, int]:
    """Return the arguments of `mmap.mmap` for a private, writable map, which may be larger than memory."""
    if sys.platform == "linux":
        return {"flags": mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)}
    return {"access": mmap.ACCESS_COPY}


def address_of(buffer: Any) -> int:
    """Return the address of an object's contiguous memory. Unlike `from_buffer`, this accepts read-only memory."""
    view = (ctypes.c_void_p * 16)()  # room for a Py_buffer, which begins with the address
    ctypes.pythonapi["PyObject_GetBuffer"](ctypes.py_object(buffer), view, 0)
    ctypes.pythonapi["PyBuffer_Release"](view)
    return view[0] or 0


def read_memory(address: int, size: int) -> bytes:
    """Read a few bytes of this process. A bad address raises OSError and does not crash, as the system copies them."""
    reading, writing = os.pipe()
    try:
        os.write(writing, (ctypes.c_char * size).from_address(address))
        return os.read(reading, size)
    finally:
        os.close(reading)
        os.close(writing)


def _lines(path: str) -> list[str]:
    if not IS_COMPLETE:
        return []
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).split("\n")[:-1]


def _addresses(span: str) -> tuple[int, int]:
    start, end = span.split("-")
    return int(start, 16), int(end, 16)


def _parse(target: str) -> OpenFile:
    return OpenFile(target.removesuffix(_DELETED), target.endswith(_DELETED))


if sys.platform == "win32":
    import msvcrt

    def _file_of_handle(handle: int) -> OpenFile | None:
        name = ctypes.create_unicode_buffer(32768)
        if not ctypes.WinDLL("kernel32").GetFinalPathNameByHandleW(ctypes.c_void_p(handle), name, len(name), 0):
            return None
        # SQLite and other libraries don't know the long form of a path.
        return OpenFile(name.value.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\"))
