"""Writes a file so that a failure leaves the old contents, and so that all else about it stays as it was."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from spawnsafe._platform import disk
from spawnsafe._saving import in_place


def is_writable(name: Any) -> bool:
    if os.path.exists(name):
        return os.access(name, os.W_OK) and not os.path.isdir(name)
    folder = os.path.dirname(os.path.realpath(name))
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


@contextlib.contextmanager
def writing(name: Any) -> Iterator[IO[bytes]]:
    """Open a draft, which takes the file's place or is copied into it when the block ends without an error."""
    try:
        if os.path.exists(name) and not os.path.isfile(name):  # a device or a pipe has no old contents
            with open(name, "wb") as file:
                yield file
        else:
            with _drafting(os.path.realpath(name)) as file:  # write through a link, as torch does
                yield file
    except OSError as error:
        raise _as_torch_raises(error, name) from None
    except RuntimeError as error:
        # torch's writer answers a full disk with an error about positions, on top of the real one.
        if isinstance(error.__context__, OSError):
            raise _as_torch_raises(error.__context__, name) from None
        raise


@contextlib.contextmanager
def _drafting(path: str) -> Iterator[IO[bytes]]:
    folder, exists = os.path.dirname(path), os.path.exists(path)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, f"the folder {folder!r} does not exist")
    if exists:
        os.close(os.open(path, os.O_WRONLY))  # replacing a read-only file would succeed
    name = os.path.join(folder, f".spawnsafe-{os.urandom(6).hex()}.tmp")
    try:
        # The draft of an existing file is private until it has that file's owner and permissions.
        handle, draft = disk.new_draft(name, 0o600 if exists else 0o666)
    except OSError:
        if not exists:
            raise
        handle, name = tempfile.mkstemp(".tmp", "spawnsafe-")
        draft = name
    try:
        with open(handle, "wb") as file:
            can_replace = not exists or (os.path.dirname(name) == folder and _take_on_identity(draft, path))
            yield file
            disk.sync(file)
            if draft != name:
                disk.give_name(handle, name)
        if not (can_replace and _replace(name, path)):
            in_place.overwrite(path, name)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(name)


def _take_on_identity(draft: str, path: str) -> bool:
    """Give the draft the file's owner, permissions and attributes. Return whether it can then stand for the file."""
    old, new = os.stat(path), os.stat(draft)
    try:
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            shutil.chown(draft, old.st_uid, old.st_gid)
        shutil.copystat(path, draft)
    except OSError:
        return False
    return old.st_nlink <= 1


def _replace(draft: str, path: str) -> bool:
    try:
        os.replace(draft, path)
    except OSError:  # the file is a mount point or, on Windows, is open
        return False
    return True


class SaveError(OSError, RuntimeError):
    """A file can't be written. `torch.save` raises RuntimeError for that, so its handlers catch this too."""


class SaveNotFoundError(SaveError, FileNotFoundError): ...


class SavePermissionError(SaveError, PermissionError): ...


class SaveIsADirectoryError(SaveError, IsADirectoryError): ...


def _as_torch_raises(error: OSError, name: Any) -> SaveError:
    """Return the error with the user's name for the file, and not the draft's."""
    cls = next((cls for cls in SaveError.__subclasses__() if isinstance(error, cls.__bases__[1])), SaveError)
    return cls(error.errno, error.strerror or str(error), os.fspath(name))
