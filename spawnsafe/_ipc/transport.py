"""How a message with tensors crosses a queue of `get_context()`.

A child's tensors are copied: small ones with the pickle, and each large one into a buffer that the reader maps. Tensors
that are shared stay so, and those from the process that made the queue become shared, as with torch's queues.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import math
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

from spawnsafe._ipc import buffers, shared_memory
from spawnsafe._pickling import load
from spawnsafe._pickling.converter import Call, Reduction
from spawnsafe._pickling.message_tensors import MessageTensors, View, used_parts
from spawnsafe._platform import anonymous_memory
from spawnsafe._upstream import torch_internals

# From this size a storage has a buffer to itself. A smaller one is copied out, so that keeping it keeps nothing else.
_LARGE = 1 << 20
_MOST_LARGE = 16
# A pipe takes 4,096 bytes in one piece. A longer write leaves the reader waiting for ever if the writer is killed.
LONGEST_IN_PIPE = 3900
# What a sender keeps for reuse: this many bytes, or in a DataLoader's worker this many batches if that is more.
_SPARE_BYTES, _SPARE_BATCHES = 1 << 27, 6
_NOT_A_PICKLE = b"\0"


class Packed:
    """A message that is ready to be written. Its contents are a pickle, and then the bytes of the small storages."""

    def __init__(self, body: memoryview, tensors: MessageTensors, shares: bool, has_link: bool) -> None:
        self.lent: list[buffers.Buffer] = []
        self._tensors, self._has_link = tensors, has_link
        self._parts: list[tuple[int, int]] = []  # by address and length
        if shares:
            shared_memory.share_for_message([storage for storage, _ in tensors.storages.values()])
        table = [self._place(storage, views, shares) for storage, views in tensors.storages.values()]
        is_plain = all(type(entry[1]) is int or entry[1] is None for entry in table)
        self._table = pickle.dumps(table) if is_plain else bytes(ForkingPickler.dumps(table))
        self._body = body
        self.size = len(self._table) + len(body) + sum(length for _, length in self._parts)

    def _place(self, storage: Any, views: list[View], shares: bool) -> tuple[int, Any, list[tuple[Any, ...]]]:
        """Return a storage's size, where the reader finds it, and its views."""
        size, address = storage.nbytes(), storage.data_ptr()
        place: Any = None  # after the pickle
        if size and (shares or storage.is_shared()):
            place = storage
        elif self._can_lend(size) and (buffer := buffers.pool().lend_at(address)):
            place = self._add(buffer)
        else:
            parts, moved = used_parts(size, views)
            used = sum(length for _, length in parts)
            if used >= _LARGE and (not self._has_link or _is_cheaper_to_share(storage, views, used)):
                shared_memory.share_for_message([storage])
                place = storage
            else:
                size, views, parts = used, moved, [(address + start, length) for start, length in parts]
                if self._can_lend(size):
                    place = self._add(_filled(size, parts))
                else:
                    self._parts += parts
        return size, place, list(map(tuple, views))

    def _can_lend(self, size: int) -> bool:
        return self._has_link and size >= _LARGE and len(self.lent) < _MOST_LARGE

    def _add(self, buffer: buffers.Buffer) -> int:
        self.lent.append(buffer)
        return len(self.lent) - 1

    def for_pipe(self) -> Reduction:
        data = b"".join(ctypes.string_at(*part) for part in self._parts)
        return _unpack, (len(self._table), len(self._body), bytearray().join((self._table, self._body, data)))

    def for_link(self, is_batch: bool) -> tuple[int, ...]:
        """Put the contents in a buffer too, the last of those lent. The result still needs their descriptors."""
        self.lent.append(_filled(self.size, self._parts, self._table, self._body))
        size = sum(buffer.size for buffer in self.lent)
        buffers.pool().trim(max(_SPARE_BYTES, _SPARE_BATCHES * size * is_batch))
        return len(self._table), len(self._body), len(self.lent)

    def fits_pipe(self) -> bool:
        return not self.lent and self.size <= LONGEST_IN_PIPE


def _is_cheaper_to_share(storage: Any, views: list[View], used: int) -> bool:
    """True if thin slices of one storage are sent again and again, such as columns. Their strides span it all."""
    if used < 16 * sum(math.prod(view.shape) * view.dtype.itemsize for view in views):
        return False
    was_sliced, vars(storage)["spawnsafe_sliced"] = "spawnsafe_sliced" in vars(storage), True
    return was_sliced


def _filled(size: int, parts: list[tuple[int, int]], *first: Any) -> buffers.Buffer:
    buffer, view = buffers.pool().take(size)
    at = 0
    for data in first:
        view[at : at + len(data)] = data
        at += len(data)
    for address, length in parts:
        ctypes.memmove(buffer.address + at, address, length)
        at += length
    return buffer.lend()


def _unpack(table_size: int, body_size: int, contents: Any, large: Sequence[memoryview] = ()) -> Any:
    contents, tensors = memoryview(contents), {}
    address = anonymous_memory.address_of(contents) + table_size + body_size
    if table := pickle.loads(contents[:table_size]):
        import torch
    for size, place, views in table:
        if place is None:
            storage = torch.UntypedStorage(size, device="cpu")
            ctypes.memmove(storage.data_ptr(), address, size)
            address += size
        else:
            storage = _storage_over(large[place][:size]) if type(place) is int else place
        for number, dtype, *layout in views:
            tensors[number] = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
    with load.attaching([tensors[number] for number in range(len(tensors))]):
        return pickle.loads(contents[table_size : table_size + body_size])


def _storage_over(memory: memoryview) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


def _unpack_lent(fds: list[int], table_size: int, body_size: int, count: int) -> Any:
    try:
        if len(fds) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        *large, contents = map(buffers.borrow, fds)
    finally:
        for fd in fds:
            os.close(fd)
    return _unpack(table_size, body_size, contents, large)


class Link:
    """Sockets beside a queue's pipe, for the descriptors of buffers. The pipe has only a label for each such message.

    The queue's locks are held while either is used, so both have the messages in the same order.
    """

    def __init__(self, reader: Any, writer: Any, ends: tuple[Any, ...]) -> None:
        self._receiving, self._sending = ends
        self._next = threading.local()
        # Pools use the pipe's ends directly. Each must still be closed as soon as it is dropped.
        reader.recv = functools.partial(self._receive, weakref.ref(reader))
        reader.recv_bytes = functools.partial(self._read, weakref.ref(reader))
        writer.send_bytes = functools.partial(self._write, weakref.ref(writer))

    def stage(self, lent: list[buffers.Buffer], sizes: tuple[int, ...]) -> None:
        """Name the message that this thread's next write stands for. multiprocessing hands on nothing but bytes."""
        self._next.message = lent, sizes

    def _write(self, writer: Any, data: Any) -> None:
        if staged := vars(self._next).pop("message", None):
            label = os.urandom(8)
            anonymous_memory.send(self._sending, label, [buffer.fd for buffer in staged[0]])
            data = _NOT_A_PICKLE + pickle.dumps((label, staged[1]))
        type(writer()).send_bytes(writer(), data)

    def _read(self, reader: Any) -> bytes:
        data = type(reader()).recv_bytes(reader())
        if not data.startswith(_NOT_A_PICKLE):
            return data
        label, sizes = pickle.loads(data[1:])
        return pickle.dumps(Call(_unpack_lent, anonymous_memory.receive(self._receiving, label), *sizes))

    def _receive(self, reader: Any) -> Any:
        return pickle.loads(self._read(reader))


@functools.cache
def collate_into_buffers(pid: int) -> None:
    """Give `default_collate` and its like a buffer, where they ask for shared memory in this process as a worker."""
    torch = sys.modules["torch"]

    def allocate(stock: Callable[[], Any], size: int) -> Any:
        if os.getpid() != pid or torch.utils.data.get_worker_info() is None:
            return stock()
        if size < _LARGE:
            return torch.UntypedStorage(size, device="cpu")
        return _storage_over(buffers.pool().take(size)[1]) if anonymous_memory.is_available() else stock()

    torch_internals.wrap_new_shared_storage(allocate)
