"""Which files this process has open or mapped, for objects that do not tell where their file is."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import io
import mmap
import os
import stat
import sys
import weakref
from typing import Any, NamedTuple

from spawnsafe._platform import anonymous_memory

_DELETED = " (deleted)"
# Whether `OpenFiles` sees every descriptor and mapping. Elsewhere, a file that it lacks may be open all the same.
IS_COMPLETE = sys.platform == "linux" and os.path.exists("/proc/self/maps")
# Windows counts a copy-on-write map wholly against the commit limit, in each process, written or not.
CHARGES_COPY_ON_WRITE = sys.platform == "win32"
# How Linux lists shared memory that has no file.
_ANONYMOUS = "/dev/zero"


class OpenFile(NamedTuple):
    """`path` is where the file is now or, if it has been deleted or replaced, where it last was."""

    path: str
    is_deleted: bool = False


class MappedByte(NamedTuple):
    """The place in a file that an address shows."""

    file: OpenFile
    offset: int
    # Whether a write there reaches the file, and so other processes.
    is_shared: bool
    # Deleted files may have had the same path. Only Linux tells.
    inode: int = 0

    @property
    def is_anonymous(self) -> bool:
        return self.file.path == _ANONYMOUS

    @property
    def is_of_device(self) -> bool:
        return os.path.dirname(self.file.path) == "/dev"


class _MapFields(ctypes.Structure):
    """How CPython's `mmap` object begins. It has no method that tells its file, which only Linux can find otherwise."""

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
        return {*self._descriptors, *(first.file for _, _, first in self._mappings)}

    def refresh(self) -> None:
        vars(self).clear()

    def may_be_written(self, path: str) -> bool:
        """Return False only if all descriptors that this process has on the file are known to be read-only."""
        if not IS_COMPLETE:
            return os.access(path, os.W_OK)
        return any(map(_is_writable, self._descriptors.get(OpenFile(path), ())))

    def writable_descriptor(self, place: MappedByte) -> int | None:
        """Return a descriptor through which a mapped file can be mapped again for writing, if there is one."""
        numbers = self._descriptors.get(place.file, ())
        return next((n for n in numbers if os.fstat(n).st_ino == place.inode and _is_writable(n)), None)

    def is_locked(self, path: str) -> bool:
        """Return whether this process is known to hold a POSIX lock on a file, which closing any descriptor drops."""
        return os.stat(path).st_ino in self._locked_inodes

    @functools.cached_property
    def _locked_inodes(self) -> set[int]:
        with contextlib.suppress(OSError):
            locks = (line.split() for line in _lines("/proc/locks") if "POSIX" in line)
            return {int(lock[-3].rpartition(":")[2]) for lock in locks if lock[-4] == str(os.getpid())}
        return set()

    def start_of(self, memory: mmap.mmap) -> MappedByte | None:
        """Return the place in a file where a map begins, if it has a file."""
        address = address_of(memory)
        if IS_COMPLETE:
            if self.mapped_at(address) is None:  # a pickling hook may have just made it
                self.refresh()
            return self.mapped_at(address)
        fields = _MapFields.from_address(id(memory) + object.__basicsize__)
        if (fields.address, fields.size, fields.position) != (address, len(memory), memory.tell()):
            return None
        if sys.platform == "win32":
            file, shared_modes = _file_of_handle(fields.file_handle), ("WRITE", "DEFAULT")
        else:  # here the default access may have come with MAP_PRIVATE
            file, shared_modes = file_of_descriptor(fields.descriptor), ("WRITE",)
        return file and MappedByte(file, fields.offset, access_of(memory) in shared_modes)

    def mapped_at(self, address: int) -> MappedByte | None:
        """Return the place in a file that an address shows. Only Linux tells."""
        index = bisect.bisect(self._mappings, (address + 1,)) - 1
        if index < 0 or address >= self._mappings[index][1]:
            return None
        start, _, first = self._mappings[index]
        return first._replace(offset=first.offset + address - start)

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
    def _mappings(self) -> list[tuple[int, int, MappedByte]]:
        return _mappings_of("self")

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


class _SecondReader(io.RawIOBase):
    """Reads through someone else's descriptor, and leaves its position alone."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._position = descriptor, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, os.fstat(self._descriptor).st_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = os.pread(self._descriptor, len(buffer), self._position)  # type: ignore[attr-defined, unused-ignore]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def second_reader(descriptor: int, path: str) -> io.BufferedReader:
    """Return a reader of an open file, from its start. To open and close the file would drop POSIX locks on it."""
    return open(path, "rb") if sys.platform == "win32" else io.BufferedReader(_SecondReader(descriptor))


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


def access_of(memory: mmap.mmap) -> str:
    """Return "READ", "WRITE", "COPY" or "DEFAULT". A map tells that only in its repr."""
    return mmap.mmap.__repr__(memory).partition("access=ACCESS_")[2].partition(",")[0]


def is_mapped_elsewhere(place: MappedByte) -> bool:
    """Return whether another process, such as a forked child, is seen to map the same file. Linux only."""
    for pid in (name for name in os.listdir("/proc") if name.isdigit() and name != os.readlink("/proc/self")):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if any((first.file, first.inode) == (place.file, place.inode) for _, _, first in _mappings_of(pid)):
                return True
    return False


def move_to_file(memory: mmap.mmap) -> None:
    """Put an anonymous file under an anonymous map, at the same address, so that it has a descriptor. Linux only."""
    descriptor = anonymous_memory.create(len(memory))
    weakref.finalize(memory, os.close, descriptor)
    with mmap.mmap(descriptor, len(memory)) as copy:
        copy[:] = memory
    anonymous_memory.map_over(memory, descriptor)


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


def _mappings_of(process: str) -> list[tuple[int, int, MappedByte]]:
    """List the start, the end and the first byte of each map of a file, in the order of their addresses."""
    lines = (line.split(maxsplit=5) for line in _lines(f"/proc/{process}/maps") if " /" in line)
    return [
        (*_addresses(span), MappedByte(_parse(path), int(offset, 16), mode[1::2] == "ws", int(inode)))
        for span, mode, offset, _, inode, path in lines
    ]


def _is_writable(descriptor: int) -> bool:
    return bool(os.lstat(f"/proc/self/fd/{descriptor}").st_mode & stat.S_IWUSR)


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
