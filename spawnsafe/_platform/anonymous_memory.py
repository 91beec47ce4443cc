"""Linux's memory files, which the size of /dev/shm doesn't limit: making them, mapping them and passing them on."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import socket
import time
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any, TypeVar

Map = TypeVar("Map", bound=mmap.mmap)
NAME = "spawnsafe-tensors"
MOST_PER_SEND = 253
_MAP_FIXED = 0x10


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
    try:
        os.close(os.memfd_create(NAME))
    except AttributeError:
        return False
    except OSError as error:  # a sandbox may forbid it
        return error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES)
    return True


def create(size: int) -> int:
    """Return the descriptor of a new file, which takes no memory until a part of it is reserved."""
    fd = os.memfd_create(NAME)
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
    address, flags = address_of(memory), mmap.MAP_SHARED | mmap.MAP_POPULATE | _MAP_FIXED
    if _mmap()(address, len(memory), mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


def address_of(memory: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@functools.cache
def _mmap() -> Any:
    pointer, number = ctypes.c_void_p, ctypes.c_int
    signature = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_size_t, *[number] * 3, ctypes.c_long, use_errno=True)
    return signature(("mmap", ctypes.CDLL(None)))


def socket_pair() -> tuple[Any, ...]:
    """Return two connected ends for `send` and `receive`, which can be pickled like those of a pipe."""
    return tuple(connection.Connection(end.detach()) for end in socket.socketpair(type=socket.SOCK_SEQPACKET))


def send(end: Any, label: bytes, fds: list[int]) -> None:
    with _as_socket(end) as link:
        while True:
            try:
                socket.send_fds(link, [label], fds)
                return
            except OSError as error:
                # Descriptors that are on their way count against the limit on open files, until they are received.
                if error.errno not in (errno.ETOOMANYREFS, errno.EAGAIN):
                    raise
                time.sleep(0.01)


def receive(end: Any, label: bytes) -> list[int]:
    """Return the descriptors that were sent with a label, as many as there is room for. Drop those sent earlier."""
    with _as_socket(end) as link:
        while True:
            found, fds, _, _ = socket.recv_fds(link, len(label), MOST_PER_SEND)
            if found == label:
                return fds
            for fd in fds:
                os.close(fd)


@contextlib.contextmanager
def _as_socket(end: Any) -> Iterator[socket.socket]:
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, end.fileno())
    try:
        if link.gettimeout() is not None:  # from `socket.setdefaulttimeout`
            link.setblocking(True)
        yield link
    finally:
        link.detach()
