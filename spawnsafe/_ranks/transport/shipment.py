"""Hands a payload to new processes: its bytes in one anonymous file, its storages in shared memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import sys
import tempfile
from multiprocessing import reduction
from typing import IO, TYPE_CHECKING, Any

from spawnsafe._pickling import load, parcel
from spawnsafe._pickling.converter import Call
from spawnsafe._ranks.transport import arena

if TYPE_CHECKING:
    from spawnsafe._pickling.pack import Payload

# multiprocessing's fork server takes about 250 descriptors for each child.
_FORKSERVER_STORAGES = 200


def share(payload: Payload, nprocs: int, start_method: str) -> None:
    """Move the payload's CPU storages to shared memory, or leave that to torch's reducer."""
    from spawnsafe._report import room

    storages = room.unshared(payload)
    if room.is_crowded(storages, nprocs) or (start_method == "forkserver" and len(storages) > _FORKSERVER_STORAGES):
        arena.gather(storages)
    elif start_method == "fork":
        for storage in storages:
            storage.share_memory_()


class Shipment:
    """Pickle it while a process starts, and it loads there as a `Delivery`. With `copies`, nothing moves."""

    def __init__(self, payload: Payload, nprocs: int, start_method: str, copies: bool = False) -> None:
        self._payload: Payload | None = payload
        self._segments = payload.segments
        self._descriptors = payload.descriptors
        self._file = _anonymous_file()
        try:
            self._attachments = parcel.write(payload, self._file, copy_storages=copies)
            if not copies:
                share(payload, nprocs, start_method)
        except BaseException:
            self.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        # Once for each process: CUDA memory and named shared memory count their references by the dump.
        descriptors = {token: reduction.DupFd(file.fileno()) for token, file in self._descriptors.items()}
        attachments = [_for_one_process(thing) for thing in self._attachments]
        manifest = reduction.ForkingPickler.dumps((self._segments, attachments, descriptors))
        span = parcel.append(self._file, manifest)
        self._file.flush()
        return Delivery, (reduction.DupFd(self._file.fileno()), span)

    def open(self) -> Opened:
        """In a forked child, which has the attachments already."""
        load.descriptors.update({token: os.dup(file.fileno()) for token, file in self._descriptors.items()})
        opened = Opened(parcel.open_map(self._file.fileno()), self._segments, self._attachments)
        self.close()
        return opened

    def close(self) -> None:
        """Let go of everything, so that a pipe which the caller closes or drops is really closed."""
        if self._payload is not None:
            self._payload.close()
        self._payload, self._attachments = None, []
        self._file.close()


class Delivery:
    def __init__(self, descriptor: Any, manifest: range) -> None:
        self._descriptor, self._manifest = descriptor, manifest

    def open(self) -> Opened:
        with open(self._descriptor.detach(), "rb", buffering=0) as file:
            mapped = parcel.open_map(file.fileno())
        segments, attachments, descriptors = pickle.loads(mapped[self._manifest.start : self._manifest.stop])
        load.descriptors.update({token: handle.detach() for token, handle in descriptors.items()})
        return Opened(mapped, segments, attachments)


class Opened:
    """A payload whose attachments are here, and whose objects are still to be rebuilt."""

    def __init__(self, mapped: mmap.mmap, segments: load.Segments, attachments: list[Any]) -> None:
        self._mapped, self._segments = mapped, segments
        self._attachments = parcel.resolve(attachments, mapped, copy=False)

    def load(self) -> tuple[Any, list[str]]:
        with load.attaching(self._attachments):
            return load.load(self._mapped, self._segments)

    def find_failures(self) -> list[tuple[int, Exception]]:
        from spawnsafe._pickling import tolerant_load

        with load.attaching(self._attachments):
            return tolerant_load.find_failures(self._mapped, self._segments[0][0])


def _for_one_process(attachment: Any) -> Any:
    if not parcel.is_storage(attachment) or attachment.device.type == "cpu":
        return attachment
    # torch shares device memory only as a tensor, so wrap the whole storage in one.
    torch = sys.modules["torch"]
    whole = torch.empty(0, dtype=torch.uint8, device=attachment.device).set_(attachment)
    return Call(_storage_of, whole)


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


def _anonymous_file() -> IO[bytes]:
    # A memfd takes no room in /dev/shm or on disk. Not every system, or every sandbox, has one.
    with contextlib.suppress(AttributeError, OSError):
        return open(os.memfd_create("spawnsafe"), "w+b")
    return tempfile.TemporaryFile()
