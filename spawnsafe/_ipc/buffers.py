"""Memory that a sender fills and lends to a reader, and fills again once the reader's last view of it has died.

Each buffer is a file of its own, so the system frees it when both have let go, however they end.
"""

from __future__ import annotations

import functools
import mmap
import os
import threading
import weakref
from typing import Any

from spawnsafe._ipc.limits import ALIGNMENT
from spawnsafe._platform import anonymous_memory

# A buffer's first byte says whether it is lent. Its contents start here.
_START = ALIGNMENT
_MOST_BUFFERS = 64
_MOST_MAPS = 20_000  # Linux allows a process 65,530 by default
_LONGEST_READ = 1 << 30
# The ids of the borrowed maps that will be handed back. A fork copies views, and nobody knows when the last copy dies.
_returnable: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_returnable.clear, after_in_parent=_returnable.clear, after_in_child=_returnable.clear)


class Buffer:
    """The sender's side."""

    def __init__(self, size: int) -> None:
        # Sizes go in steps of up to an eighth, so that a batch which is a little longer fits too.
        self.size = size + -size % max(1 << size.bit_length() >> 4, mmap.PAGESIZE)
        with anonymous_memory.allocating(size):
            self.fd = anonymous_memory.create(_START + self.size)
            weakref.finalize(self, os.close, self.fd).atexit = False  # a queue may still be sending at exit
            anonymous_memory.reserve(self.fd, 0, _START + self.size)
            self._map = anonymous_memory.map_whole(self.fd, mmap.mmap)
        self.address = anonymous_memory.address_of(self._map) + _START
        self._view: Any = lambda: None
        self.was_lent = False

    def is_free(self) -> bool:
        return self._view() is None and not self._map[0]

    def view(self, size: int) -> memoryview:
        """Return the contents. The buffer is in use for as long as this very object lives."""
        view = memoryview(self._map)[_START : _START + size]
        self._view, self.was_lent = weakref.ref(view), False
        return view

    def lend(self) -> Buffer:
        self._map[0] = self.was_lent = True
        return self


class Pool:
    """The buffers that a process has used lately, since a new one costs several times as much as filling it."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []  # the latest first
        self._lock = threading.RLock()

    def take(self, size: int) -> tuple[Buffer, memoryview]:
        with self._lock:
            fitting = (b for b in self._buffers if size <= b.size <= 2 * size + mmap.PAGESIZE and b.is_free())
            buffer = next(fitting, None) or Buffer(size)
            self._buffers = [buffer, *(other for other in self._buffers if other is not buffer)][:_MOST_BUFFERS]
            return buffer, buffer.view(size)

    def lend_at(self, address: int) -> Buffer | None:
        """Lend the buffer whose contents start at an address. One flag can't count readers, so each is lent once."""
        with self._lock:
            return next((b.lend() for b in self._buffers if b.address == address and not b.was_lent), None)

    def trim(self, limit: int) -> None:
        """Let go of the oldest buffers, down to so many bytes. A reader that has one keeps it."""
        with self._lock:
            total = sum(buffer.size for buffer in self._buffers)
            while total > limit:
                total -= self._buffers.pop().size


def pool() -> Pool:
    return _pool_of(os.getpid())


@functools.lru_cache(maxsize=1)
def _pool_of(pid: int) -> Pool:
    return Pool()


class _Borrowed(mmap.mmap):
    def __del__(self, returnable: set[int] = _returnable) -> None:
        if id(self) in returnable:
            returnable.discard(id(self))
            self[0] = False


def borrow(fd: int) -> memoryview:
    """Map a buffer that was lent to this process. It goes back when the last view of the result dies."""
    size = os.fstat(fd).st_size - _START
    if len(_returnable) >= _MOST_MAPS and size <= _LONGEST_READ:
        return memoryview(read(fd, size))
    with anonymous_memory.allocating(size):
        memory = anonymous_memory.map_whole(fd, _Borrowed)
    _returnable.add(id(memory))
    return memoryview(memory)[_START:]


def read(fd: int, size: int) -> bytearray:
    """Copy a buffer that was lent to this process, and hand it back. For a small one, that is faster than a map."""
    os.preadv(fd, [contents := bytearray(size)], _START)
    os.pwrite(fd, b"\0", 0)
    return contents
