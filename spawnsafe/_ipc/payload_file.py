"""A payload as a file, and how that file reaches new processes.

The file holds the pickles and then each large buffer, aligned so that a reader can map it. A small index says where
they lie, and carries what can't be bytes: shared storages and descriptors.
"""

from __future__ import annotations

import mmap
import os
import pickle
from collections.abc import Callable
from multiprocessing import reduction
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from spawnsafe._base.gc_pause import gc_paused
from spawnsafe._base.inspection import is_storage
from spawnsafe._ipc import shared_memory
from spawnsafe._ipc.limits import ALIGNMENT
from spawnsafe._pickling import load, tolerant_load
from spawnsafe._pickling.converter import Call
from spawnsafe._platform import system
from spawnsafe._upstream import device_internals, torch_internals

if TYPE_CHECKING:
    from spawnsafe._pickling.pack import Payload

# Says of a storage whether the reader gets a copy of its own. Any other storage is shared.
IsCopied = Callable[[Any], bool]


class BufferInFile(NamedTuple):
    span: range


class StorageInFile(NamedTuple):
    span: range
    device: str


class Part(NamedTuple):
    """Which of a payload's bytes, attachments and descriptors a reader gets."""

    first_byte: int = 0
    attachments: slice = slice(None)
    descriptors: slice = slice(None)

    @classmethod
    def through_root(cls, payload: Payload) -> Part:
        return cls(0, slice(payload.root_attachments), slice(payload.root_descriptors))

    @classmethod
    def after_root(cls, payload: Payload) -> Part:
        end = payload.segments[0][0].stop
        return cls(end, slice(payload.root_attachments, None), slice(payload.root_descriptors, None))


WHOLE = Part()


def write(payload: Payload, file: IO[bytes], is_copied: IsCopied, part: Part = WHOLE) -> list[Any]:
    """Write a payload. Return its attachments, with a place in the file for each one that went there."""
    if part.first_byte:
        file.truncate(file.seek(part.first_byte))  # the pickles keep their places, behind a hole
    file.write(payload.stream.getbuffer()[part.first_byte :])
    attachments = []
    for thing in payload.attachments[part.attachments]:
        if type(thing) is pickle.PickleBuffer:
            thing = BufferInFile(_append(file, thing.raw()))
        elif is_storage(thing) and is_copied(thing):
            thing = StorageInFile(_append(file, torch_internals.storage_memory(thing.cpu())), str(thing.device))
        attachments.append(thing)
    file.flush()
    return attachments


def _append(file: IO[bytes], data: memoryview) -> range:
    file.write(bytes(-file.tell() % ALIGNMENT))
    start = file.tell()
    file.write(data)
    return range(start, start + data.nbytes)


class MappedPayload:
    """A payload whose file is mapped here, and whose objects are still to be rebuilt.

    The map is copy-on-write: readers share its pages until one writes, and then only that reader sees the change.
    Buffers and copied storages are views of the map. With `place`, they are copies that don't keep the map open, and
    `place(device)` says where a storage from that device goes.
    """

    def __init__(
        self,
        fd: int,
        segments: tolerant_load.Segments,
        attachments: list[Any],
        place: Callable[[str], str] | None = None,
    ) -> None:
        self._map, self._segments, self._place = mmap.mmap(fd, 0, access=mmap.ACCESS_COPY), segments, place
        self._attachments = list(map(self._resolve, attachments))

    def load(self) -> tuple[Any, list[Any]]:
        """Return the root, and what was left out."""
        with load.attaching(self._attachments):
            return load.load(self._map, self._segments)

    def find_failures(self) -> list[tuple[int, Exception]]:
        with load.attaching(self._attachments):
            return load.find_failures(self._map, self._segments)

    def load_through_root(self) -> Callable[[MappedPayload], tuple[Any, list[Any]]]:
        """Load the root and the steps before it, none of which may fail.

        Return a function like `load`. It takes the `Part.after_root` of any payload that begins as this one does.
        """
        stream, attachments, end = _Stream(self._map), self._attachments, self._segments[0][0].stop
        unpickler = tolerant_load.Unpickler(stream)
        with load.attaching(attachments), gc_paused():
            while stream.map.tell() < end:
                root = unpickler.load()
        del stream.map

        def load_rest(later: MappedPayload) -> tuple[Any, list[Any]]:
            stream.map = later._map
            stream.map.seek(end)
            with load.attaching([*attachments, *later._attachments]):
                for start in sorted(span.start for span, _ in later._segments if span.start >= end):
                    try:
                        unpickler.load()
                    except Exception:
                        return tolerant_load.load_rest(stream.map, later._segments, start, unpickler.memo.copy(), root)
            return root, []

        return load_rest

    def _resolve(self, thing: Any) -> Any:
        if type(thing) not in (BufferInFile, StorageInFile):
            return thing
        view = memoryview(self._map)[thing.span.start : thing.span.stop]
        if type(thing) is BufferInFile:
            return bytearray(view) if self._place else view
        import torch

        data = torch.frombuffer(view, dtype=torch.uint8) if view.nbytes else torch.empty(0, dtype=torch.uint8)
        return (data.to(self._place(thing.device), copy=True) if self._place else data).untyped_storage()


class _Stream:
    """Lets an unpickler go on in another map. Giving its memo to a new one would touch every object's page."""

    def __init__(self, first: mmap.mmap) -> None:
        self.map = first

    def read(self, size: int) -> bytes:
        return self.map.read(size)

    def readline(self) -> bytes:
        return self.map.readline()


class PayloadFile:
    """The parent's end. Pickle it while a process starts, and it loads there as a `PayloadHandle`.

    The bytes bypass multiprocessing's start-up pipe, where more than 64 kB makes children start one after another.
    """

    def __init__(
        self,
        payload: Payload,
        nprocs: int,
        start_method: str,
        is_copied: IsCopied = lambda _: False,
        part: Part = WHOLE,
    ) -> None:
        self._segments, self._descriptors = payload.segments, dict(list(payload.descriptors.items())[part.descriptors])
        self._payload: Payload | None = payload
        self._file = system.anonymous_file()
        self._index: IO[bytes] | None = None
        try:
            self._attachments = write(payload, self._file, is_copied, part)
            shared_memory.share(self._attachments, nprocs, start_method)
        except BaseException:
            self.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # Each process gets its own index: CUDA memory and named shared memory count their references by the dump.
        descriptors = {token: system.InheritedFile(file.fileno()) for token, file in self._descriptors.items()}
        index = (self._segments, list(map(_shareable, self._attachments)), descriptors)
        self._close_index()
        self._index = system.anonymous_file()
        self._index.write(reduction.ForkingPickler.dumps(index))
        self._index.seek(0)
        return PayloadHandle, tuple(system.InheritedFile(file.fileno()) for file in (self._file, self._index))

    def open(self) -> MappedPayload:
        """Map the file in a forked child, which has the attachments already."""
        load.descriptors.update({token: os.dup(file.fileno()) for token, file in self._descriptors.items()})
        mapped = MappedPayload(self._file.fileno(), self._segments, self._attachments)
        self.close()
        return mapped

    def close(self) -> None:
        """Let go of everything, so that a pipe which the caller closes or drops is really closed."""
        if self._payload is not None:
            self._payload.close()
        self._payload, self._attachments = None, []
        self._file.close()
        self._close_index()

    def _close_index(self) -> None:
        if self._index is not None:
            self._index.close()


class PayloadHandle(NamedTuple):
    """A spawned child's end."""

    file: system.InheritedFile
    index_file: system.InheritedFile

    def open(self) -> MappedPayload:
        with open(self.index_file.fd, "rb") as index, open(self.file.fd, "rb", buffering=0):
            segments, attachments, descriptors = pickle.load(index)
            load.descriptors.update({token: inherited.fd for token, inherited in descriptors.items()})
            return MappedPayload(self.file.fd, segments, attachments)


def _shareable(attachment: Any) -> Any:
    if not is_storage(attachment) or attachment.device.type == "cpu":
        return attachment
    return Call(_storage_of, device_internals.whole_tensor(attachment))


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()
