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
from collections.abc import Callable, Sequence
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from spawnsafe._ipc import buffers, shared_memory
from spawnsafe._pickling import load
from spawnsafe._pickling.converter import Call
from spawnsafe._pickling.message_tensors import MessageTensors, View, used_parts
from spawnsafe._pickling.reducers.tensors import storage_over
from spawnsafe._platform import anonymous_memory
from spawnsafe._upstream import mp_internals, torch_internals

# Up to this size a storage travels whole, however little of it is used.
_SMALL = 1 << 14
# From this size a storage has a buffer to itself. A smaller one is copied out, so that keeping it keeps nothing else.
_LARGE = 1 << 20
_MOST_LARGE = 16
# A pipe takes 4,096 bytes in one piece. A longer write leaves the reader waiting for ever if the writer is killed.
LONGEST_WRITE = 4000
# What a sender keeps for reuse: this many bytes, or in a DataLoader's worker this many batches if that is more.
_SPARE_BYTES, _SPARE_BATCHES = 1 << 27, 6
_NOT_A_PICKLE = b"\0"


class Packed(NamedTuple):
    """A message that is ready to be written: bytes for the pipe, and the buffers whose descriptors go before them."""

    data: bytes
    lent: Sequence[buffers.Buffer] = ()


class Contents:
    """A message's table of storages, its pickle, and the bytes of its small storages, in that order."""

    def __init__(self, body: memoryview, tensors: MessageTensors, shares: bool, has_descriptor_pipe: bool) -> None:
        self._body, self._tensors, self._has_descriptor_pipe = body, tensors, has_descriptor_pipe
        self._parts: list[tuple[int, int]] = []  # by address and length
        self._lent: list[buffers.Buffer] = []
        if shares:
            shared_memory.share_for_message([storage for storage, _ in tensors.storages.values()])
        table = [self._place(storage, views, shares) for storage, views in tensors.storages.values()]
        is_plain = {type(entry[1]) for entry in table} <= {int, type(None)}
        self._table = pickle.dumps(table) if is_plain else bytes(ForkingPickler.dumps(table))

    def _place(self, storage: Any, views: list[View], shares: bool) -> tuple[int, Any, list[View]]:
        """Return a storage's size, its place and its views. The place is itself, a buffer's number, or None."""
        size, address = storage.nbytes(), storage.data_ptr()
        if size and (shares or storage.is_shared()):
            return size, storage, views
        if size <= _SMALL:
            self._parts.append((address, size))
            return size, None, views
        if self._can_lend(size) and (buffer := buffers.pool().lend_at(address)):
            return size, self._add(buffer), views
        used, parts, moved = used_parts(address, size, views)
        if used >= _LARGE and (not self._has_descriptor_pipe or _is_cheaper_to_share(storage, views, used)):
            shared_memory.share_for_message([storage])
            return size, storage, views
        if self._can_lend(used):
            return used, self._add(_filled(used, parts)), moved
        self._parts += parts
        return used, None, moved

    def _can_lend(self, size: int) -> bool:
        return size >= _LARGE and self._has_descriptor_pipe and len(self._lent) < _MOST_LARGE

    def _add(self, buffer: buffers.Buffer) -> int:
        self._lent.append(buffer)
        return len(self._lent) - 1

    def pack(self, is_batch: bool) -> Packed:
        sizes = len(self._table), len(self._body)
        size = sum(sizes) + sum(length for _, length in self._parts)
        if not self._has_descriptor_pipe or (size <= LONGEST_WRITE - 200 and not self._lent):
            data = bytearray().join([self._table, self._body, *(ctypes.string_at(*part) for part in self._parts)])
            return Packed(pickle.dumps(Call(_unpack, *sizes, data), 5))
        self._add(_filled(size, self._parts, self._table, self._body))
        buffers.pool().trim(max(_SPARE_BYTES, is_batch * _SPARE_BATCHES * sum(buffer.size for buffer in self._lent)))
        return Packed(_NOT_A_PICKLE + pickle.dumps((os.urandom(8), len(self._lent), size, *sizes)), self._lent)


def _is_cheaper_to_share(storage: Any, views: list[View], used: int) -> bool:
    """True if thin slices of one storage are sent again and again, such as columns. Their strides span it all."""
    if used < 16 * sum(math.prod(shape) * dtype.itemsize for _, dtype, _, shape, _ in views):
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

        cpu = torch.device("cpu")
    for size, place, views in table:
        if place is None and len(views) == 1:  # most tensors are the whole of their storage, and take one call
            number, dtype, offset, shape, strides = views[0]
            if offset == 0 and size == math.prod(shape) * dtype.itemsize:
                tensors[number] = tensor = torch.empty_strided(shape, strides, dtype=dtype, device=cpu)
                if tensor.is_contiguous():
                    ctypes.memmove(tensor.data_ptr(), address, size)
                    address += size
                    continue
        if place is None:
            storage = torch.UntypedStorage(size, device=cpu)
            ctypes.memmove(storage.data_ptr(), address, size)
            address += size
        else:
            storage = storage_over(large[place][:size]) if type(place) is int else place
        for number, dtype, *layout in views:
            tensors[number] = torch.empty(0, dtype=dtype, device=cpu).set_(storage, *layout)
    with load.attaching([tensors[number] for number in range(len(tensors))]):
        return pickle.loads(contents[table_size : table_size + body_size])


def _unpack_lent(fds: list[int], count: int, size: int, table_size: int, body_size: int) -> Any:
    try:
        if len(fds) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        large = list(map(buffers.borrow, fds[:-1]))
        contents = buffers.read(fds[-1], size) if size < _LARGE else buffers.borrow(fds[-1])
    finally:
        for fd in fds:
            os.close(fd)
    return _unpack(table_size, body_size, contents, large)


class PipeEnd(connection.Connection):  # type: ignore[type-arg, unused-ignore]
    """An end of a queue's pipe, joined to a second pipe that carries the descriptors of its messages' buffers.

    The queue's locks are held while either is used, so both have the messages in the same order.
    """

    descriptors: anonymous_memory.DescriptorPipe
    _next: threading.local

    @classmethod
    def adopt(cls, end: Any, descriptors: anonymous_memory.DescriptorPipe) -> None:
        end.__class__, end.descriptors, end._next = cls, descriptors, threading.local()

    def has_room(self) -> bool:
        """True if writing a message that fits the pipe would not block."""
        return anonymous_memory.is_writable(self) and self.descriptors.has_room()

    def write(self, packed: Packed) -> None:
        if packed.lent:
            self.descriptors.send(packed.data, [buffer.fd for buffer in packed.lent])
        super().send_bytes(packed.data)

    def stage(self, packed: Packed) -> None:
        """Replace this thread's next write. multiprocessing hands on nothing but bytes from pickling to writing."""
        self._next.packed = packed

    def send_bytes(self, data: Any) -> None:  # type: ignore[override]
        self.write(vars(self._next).pop("packed", None) or Packed(data))

    def poll(self, timeout: float | None = 0.0) -> bool:
        return anonymous_memory.is_readable(self, timeout)

    def recv_bytes(self) -> bytes:  # type: ignore[override]
        data = super().recv_bytes()
        if not data.startswith(_NOT_A_PICKLE):
            return data
        fds = self.descriptors.receive(data)
        return pickle.dumps(Call(_unpack_lent, fds, *pickle.loads(data[1:])[1:]))

    def recv(self) -> Any:
        return pickle.loads(self.recv_bytes())


ForkingPickler.register(PipeEnd, mp_internals.forking_reducers()[connection.Connection])


@functools.cache
def collate_into_buffers(pid: int) -> None:
    """Give `default_collate` and its like a buffer, where they ask for shared memory in this process as a worker."""
    torch = sys.modules["torch"]

    def allocate(stock: Callable[[], Any], size: int) -> Any:
        if os.getpid() != pid:
            return stock()
        if size < _LARGE:
            return torch.UntypedStorage(size, device="cpu")
        return storage_over(buffers.pool().take(size)[1]) if anonymous_memory.is_available() else stock()

    torch_internals.wrap_new_shared_storage(allocate)
