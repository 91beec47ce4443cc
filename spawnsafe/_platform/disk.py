"""Writes files so that a kill leaves nothing, and so that what has been written survives a power cut."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import IO

_DESCRIPTORS = "/proc/self/fd"


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":  # there fsync leaves the data in the drive's cache, to be written in any order
        import fcntl

        with contextlib.suppress(OSError):  # network file systems lack it
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def new_draft(name: str, mode: int) -> tuple[int, str]:
    """Return the descriptor of a new file and a path to it. Where it can, the file lacks its name until `give_name`."""
    if sys.platform == "linux" and os.path.isdir(_DESCRIPTORS):
        open_unnamed = functools.partial(os.open, os.path.dirname(name), os.O_TMPFILE | os.O_RDWR, mode)
        with contextlib.suppress(OSError):  # network file systems lack it, and a sandbox may refuse the link
            with open(open_unnamed(), "rb") as trial:
                give_name(trial.fileno(), name)
            os.unlink(name)
            return (fd := open_unnamed()), f"{_DESCRIPTORS}/{fd}"
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), mode), name


def give_name(fd: int, name: str) -> None:
    # Only with a folder's descriptor does Python follow the link. An absolute path makes no use of it.
    os.link(f"{_DESCRIPTORS}/{fd}", name, src_dir_fd=fd)
