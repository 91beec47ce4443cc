"""Linux's memory files, which the size of /dev/shm doesn't limit: making them, mapping them and passing them on."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import select
import socket
import sys
import time
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any, TypeVar

from spawnsafe._platform import system

Map = TypeVar("Map", bound=mmap.mmap)
NAME = "spawnsafe-tensors"
_LONGEST_LABEL, _MOST_PER_SEND = 256, 253
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1


class Exhausted(RuntimeError):
    """There is no memory for tensors. torch raises a RuntimeError for that too."""


@contextlib.contextmanager
def allocating(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Exhausted(f"unable to allocate {size:,} bytes of memory for tensors: {error.strerror}") from error


@functools.cache
def is_available() -> bool:
    if sys.platform != "linux" or not hasattr(_libc(), "memfd_create"):
        return False
    try:
        os.close(create(0))
    except OSError as error:  # a sandbox may forbid it
        return error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES)
    return True


def create(size: int) -> int:
    """Return the descriptor of a new file, which takes no memory until a part of it is reserved."""
    if (fd := _libc().memfd_create(NAME.encode(), _MFD_CLOEXEC)) < 0:  # some of conda's Pythons lack `os.memfd_create`
        raise _last_error()
    try:
        os.ftruncate(fd, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def reserve(fd: int, start: int, size: int) -> None:
    """Take the memory now, so that a lack of it is an error here and not a bus error at some later write."""
    os.posix_fallocate(fd, start, size)


def map_whole(fd: int, cls: type[Map]) -> Map:
    """Map a file. The map takes over the addresses of an empty one, because `mmap.mmap(fd)` would hold a descriptor."""
    memory = cls(-1, os.fstat(fd).st_size, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE)
    map_over(memory, fd)
    return memory


def map_over(memory: mmap.mmap, fd: int, offset: int = 0, populate: bool = True) -> None:
    """Put a shared map of a file at the addresses of another map."""
    address, flags = address_of(memory), mmap.MAP_SHARED | mmap.MAP_POPULATE * populate | _MAP_FIXED
    if _libc().mmap(address, len(memory), mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset) != address:
        raise _last_error()


def address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class _View(socket.socket):
    """A socket whose descriptor belongs to another object."""

    def __del__(self) -> None:
        self.detach()


class DescriptorPipe:
    """Carries labelled lists of descriptors, each in one piece. It can be pickled while a process starts."""

    def __init__(self, *inherited: system.InheritedFile) -> None:
        fds = [end.fd for end in inherited] or [end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET)]
        self._owners: list[Any] = list(map(connection.Connection, fds))  # a dropped socket would give a warning
        self._receiving, self._sending = ends = [_View(fileno=fd) for fd in fds]
        for end in ends:
            end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
            end.set_inheritable(False)

    def __reduce__(self) -> tuple[Any, ...]:
        return DescriptorPipe, tuple(system.InheritedFile(owner.fileno()) for owner in self._owners)

    def has_room(self) -> bool:
        return is_writable(self._sending)

    def send(self, label: bytes, fds: list[int]) -> None:
        while True:
            try:
                socket.send_fds(self._sending, [label], fds)
                return
            except OSError as error:
                # Descriptors that are on their way count against the limit on open files, until they are received.
                if error.errno not in (errno.ETOOMANYREFS, errno.EAGAIN):
                    raise
                time.sleep(0.01)

    def receive(self, label: bytes) -> list[int]:
        """Return the descriptors that were sent with a label, as many as may be opened. Drop those sent earlier."""
        while True:
            found, fds, _, _ = socket.recv_fds(self._receiving, _LONGEST_LABEL, _MOST_PER_SEND)
            if found == label:
                return fds
            for fd in fds:
                os.close(fd)


def is_writable(end: Any) -> bool:
    (poll := select.poll()).register(end, select.POLLOUT)
    return bool(poll.poll(0))


def is_readable(end: Any, seconds: float | None) -> bool:
    """Do what `Connection.poll` does, without making a selector for each call."""
    (poll := select.poll()).register(end, select.POLLIN)
    return bool(poll.poll(None if seconds is None else 1000 * max(seconds, 0)))
