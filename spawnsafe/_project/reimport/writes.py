"""Keeps what a repeated import writes through Python out of the parent's files and output."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from pathlib import Path
from typing import IO, Any

from spawnsafe._platform import anonymous_memory, open_files, system
from spawnsafe._project.origin import is_project_calling
from spawnsafe._project.reimport.repeated_import import RepeatedImport, Replacements
from spawnsafe._upstream.python_internals import PATH_ACCESSOR


def discard_output(repeat: RepeatedImport) -> None:
    """Discard what is printed, which the parent has printed already."""
    with contextlib.suppress(AttributeError, TypeError):  # there is no stream, or it takes no attributes
        repeat.replace(sys.stdout, "write", lambda _, stock, text: len(text))


def _open(repeat: RepeatedImport, stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    only_writes = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
    if only_writes and "opener" not in kwargs and repeat.is_parents(file) and os.path.isfile(file):
        with system.anonymous_file() as scratch:
            opened = stock(file, mode, *args, **kwargs, opener=lambda *_: os.dup(scratch.fileno()))
        repeat.callback(_append_from_now_on, opened, Path(os.fsdecode(file)).absolute())
        return opened
    is_update = "+" in mode and repeat.is_parents(file) and os.path.isfile(file)
    opened = stock(file, mode, *args, **kwargs)
    if is_update:
        _hold(repeat, opened.fileno())
    if opened.writable() and _is_held(repeat, opened.fileno()):
        _skip_writes(repeat, opened)
    return opened


def _append_from_now_on(file: IO[Any], path: Path) -> None:
    if not file.closed:
        file.flush()
        with open(path, "ab+" if file.readable() else "ab") as real:
            os.dup2(real.fileno(), file.fileno(), inheritable=False)


def _open_descriptor(repeat: RepeatedImport, stock: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    writes = flags & (os.O_CREAT | os.O_WRONLY | os.O_RDWR) and not kwargs.get("dir_fd")
    if not (writes and repeat.is_parents(path) and os.path.isfile(path)):
        return stock(path, flags, *args, **kwargs)
    if flags & (os.O_TRUNC | os.O_EXCL) and is_project_calling():  # to a library the file may be a lock
        with system.anonymous_file() as scratch:
            return os.dup(scratch.fileno())
    _hold(repeat, fd := stock(path, flags & ~os.O_TRUNC, *args, **kwargs))
    return fd


def _hold(repeat: RepeatedImport, fd: int) -> None:
    """Let the import read an open file but not change it. Few do this, so nothing is replaced before."""
    if not repeat.updated:
        repeat.replace(mmap, "mmap", _map)
        for name, replacement in (("write", _write), ("pwrite", _write), ("ftruncate", _truncate)):
            if hasattr(os, name):
                repeat.replace(os, name, replacement)
    repeat.updated.add(_identity(fd))


def _is_held(repeat: RepeatedImport, fd: int) -> bool:
    return bool(repeat.updated) and fd >= 0 and _identity(fd) in repeat.updated


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _skip_writes(repeat: RepeatedImport, file: Any) -> None:
    raw = getattr(buffer := getattr(file, "buffer", file), "raw", buffer)

    def write(data: Any) -> int:
        raw.seek(size := memoryview(data).nbytes, os.SEEK_CUR)
        return size

    @repeat.callback
    def resume() -> None:
        if not raw.closed:
            file.flush()
        del raw.write, raw.truncate

    raw.write, raw.truncate = write, lambda size=None: raw.tell() if size is None else size


def _write(repeat: RepeatedImport, stock: Any, fd: int, data: Any, *offset: int) -> int:
    return memoryview(data).nbytes if _is_held(repeat, fd) else stock(fd, data, *offset)


def _truncate(repeat: RepeatedImport, stock: Any, fd: int, length: int) -> None:
    if not _is_held(repeat, fd):
        stock(fd, length)


def _map(repeat: RepeatedImport, stock: Any, fileno: int, length: int, *args: Any, **kwargs: Any) -> Any:
    """Map a held file privately, and on Linux share the same addresses once the import has ended."""
    memory = stock(fileno, length, *args, **kwargs)
    start = open_files.OpenFiles().start_of(memory) if _is_held(repeat, fileno) else None
    if start is None or not start.is_shared or memoryview(memory).readonly:
        return memory
    offset = args[-1] if len(args) == (3 if sys.platform == "win32" else 4) else kwargs.get("offset", 0)
    memory = stock(fileno, length, offset=offset, **open_files.copy_on_write_options())
    if sys.platform == "linux":
        repeat.callback(_share, memory, os.dup(fileno), offset)
    return memory


def _share(memory: mmap.mmap, fd: int, offset: int) -> None:
    if not memory.closed:
        anonymous_memory.map_over(memory, fd, offset, populate=False)
    os.close(fd)


REPLACEMENTS: Replacements = {
    "builtins": {"open": _open},
    "io": {"open": _open},
    "os": {"open": _open_descriptor},
    "pathlib": {f"{PATH_ACCESSOR}.open": _open},
}
