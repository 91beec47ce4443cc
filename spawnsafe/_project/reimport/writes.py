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
from spawnsafe._project.reimport.repetition import Repetition, Replacements
from spawnsafe._upstream.python_internals import PATH_ACCESSOR


def discard_output(repetition: Repetition) -> None:
    """Discard what is printed, which the parent has printed already."""
    with contextlib.suppress(AttributeError, TypeError):  # there is no stream, or it takes no attributes
        repetition.replace(sys.stdout, "write", lambda _, stock, text: len(text))


def _open(repetition: Repetition, stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    only_writes = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
    if only_writes and "opener" not in kwargs and repetition.is_parents(file) and os.path.isfile(file):
        with system.anonymous_file() as scratch:
            opened = stock(file, mode, *args, **kwargs, opener=lambda *_: os.dup(scratch.fileno()))
        repetition.callback(_append_from_now_on, opened, Path(os.fsdecode(file)).absolute())
        return opened
    is_update = "+" in mode and repetition.is_parents(file) and os.path.isfile(file)
    opened = stock(file, mode, *args, **kwargs)
    if is_update:
        _hold(repetition, opened.fileno())
    if opened.writable() and _is_held(repetition, opened.fileno()):
        _skip_writes(repetition, opened)
    return opened


def _append_from_now_on(file: IO[Any], path: Path) -> None:
    if not file.closed:
        file.flush()
        with open(path, "ab+" if file.readable() else "ab") as real:
            os.dup2(real.fileno(), file.fileno(), inheritable=False)


def _open_descriptor(repetition: Repetition, stock: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    writes = flags & (os.O_CREAT | os.O_WRONLY | os.O_RDWR) and not kwargs.get("dir_fd")
    if not (writes and repetition.is_parents(path) and os.path.isfile(path)):
        return stock(path, flags, *args, **kwargs)
    if flags & (os.O_TRUNC | os.O_EXCL) and is_project_calling():  # to a library the file may be a lock
        with system.anonymous_file() as scratch:
            return os.dup(scratch.fileno())
    _hold(repetition, fd := stock(path, flags & ~os.O_TRUNC, *args, **kwargs))
    return fd


def _hold(repetition: Repetition, fd: int) -> None:
    """Let the import read an open file but not change it. Few do this, so nothing is replaced before."""
    if not repetition.updated:
        repetition.replace(mmap, "mmap", _map)
        for name, replacement in (("write", _write), ("pwrite", _write), ("ftruncate", _truncate)):
            if hasattr(os, name):
                repetition.replace(os, name, replacement)
    repetition.updated.add(_identity(fd))


def _is_held(repetition: Repetition, fd: int) -> bool:
    return bool(repetition.updated) and fd >= 0 and _identity(fd) in repetition.updated


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _skip_writes(repetition: Repetition, file: Any) -> None:
    raw = getattr(buffer := getattr(file, "buffer", file), "raw", buffer)

    def write(data: Any) -> int:
        raw.seek(size := memoryview(data).nbytes, os.SEEK_CUR)
        return size

    @repetition.callback
    def resume() -> None:
        if not raw.closed:
            file.flush()
        del raw.write, raw.truncate

    raw.write, raw.truncate = write, lambda size=None: raw.tell() if size is None else size


def _write(repetition: Repetition, stock: Any, fd: int, data: Any, *offset: int) -> int:
    return memoryview(data).nbytes if _is_held(repetition, fd) else stock(fd, data, *offset)


def _truncate(repetition: Repetition, stock: Any, fd: int, length: int) -> None:
    if not _is_held(repetition, fd):
        stock(fd, length)


def _map(repetition: Repetition, stock: Any, fileno: int, length: int, *args: Any, **kwargs: Any) -> Any:
    """Map a held file privately, and on Linux share the same addresses once the import has ended."""
    memory = stock(fileno, length, *args, **kwargs)
    start = open_files.OpenFiles().start_of(memory) if _is_held(repetition, fileno) else None
    if start is None or not start.is_shared or memoryview(memory).readonly:
        return memory
    offset = args[3] if len(args) > 3 else kwargs.get("offset", 0)
    memory = stock(fileno, length, offset=offset, **open_files.copy_on_write_options())
    if sys.platform == "linux":
        repetition.callback(_share, memory, os.dup(fileno), offset)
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
