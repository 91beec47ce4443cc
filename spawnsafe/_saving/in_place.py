"""Overwrites a checkpoint that can't be replaced, so that `torch.load` finds the old or the new one at every moment.

A zip archive is read from its end, where a short record says where the directory of its members is. So the file can
hold two archives, and a truncation, which is atomic, switches from one to the other:

    old                                          as it was
    old    new, moved    old's end record        still the old one
    old    new, moved                            the new one
    new    new, moved                            still the moved one
    new                                          as torch writes it
"""

from __future__ import annotations

import errno
import io
import os
import shutil
import zipfile

from spawnsafe._platform import disk

_END_RECORD_BYTES = 98  # with the two records of zip64 before it
_PAGE = 1 << 16  # the moved tensors stay aligned, for `torch.load(mmap=True)`


def overwrite(path: str, draft: str) -> None:
    """Give the file the draft's contents. This needs room for both; without it, the file stays as it was."""
    with open(draft, "rb") as new:
        old_size, new_size = os.path.getsize(path), os.path.getsize(draft)
        offset = (max(old_size, new_size) // _PAGE + 1) * _PAGE
        directory = _moved_directory(draft, offset, offset + new_size)
        end = offset + new_size + len(directory)
        try:
            with open(path, "r+b") as file:
                file.seek(max(0, old_size - _END_RECORD_BYTES))
                end_record = file.read()
                file.seek(end)
                file.write(end_record)
                disk.sync(file)
                file.seek(offset)
                shutil.copyfileobj(new, file)
                file.write(directory)
                disk.sync(file)
        except BaseException:
            os.truncate(path, old_size)  # once it is closed, so that nothing buffered follows
            raise
        with open(path, "r+b") as file:
            file.truncate(end)
            disk.sync(file)
            new.seek(0)
            shutil.copyfileobj(new, file)
            disk.sync(file)
            file.truncate(new_size)
            disk.sync(file)


def _moved_directory(draft: str, offset: int, position: int) -> bytes:
    """Return the directory to write at `position`, for a copy of the draft that starts at `offset`."""
    try:
        with zipfile.ZipFile(draft) as archive:
            members = archive.infolist()
    except zipfile.BadZipFile:
        raise OSError(errno.EBUSY, "the file can't be replaced, and only torch's zip format can overwrite it") from None
    for member in members:
        member.header_offset += offset
    with zipfile.ZipFile(tail := _Tail(position), "w") as moved:
        moved.infolist().extend(members)
    return tail.getvalue()


class _Tail(io.BytesIO):
    """The part of a file from `position` on."""

    def __init__(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position + super().tell()

    def seek(self, position: int, whence: int = os.SEEK_SET, /) -> int:
        return self._position + super().seek(position - self._position, whence)
