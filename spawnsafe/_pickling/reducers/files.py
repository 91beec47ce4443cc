"""The standard streams, and files that another process can open again without disturbing this one."""

from __future__ import annotations

import functools
import io
import os
import stat
import sys
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Conversion, Converter, Destination, Reduction, Unsendable, then
from spawnsafe._pickling.inspection import pickles_itself
from spawnsafe._upstream import python_internals

_STREAMS = ("stdin", "stdout", "stderr")
_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def standard_stream(file: object) -> tuple[str, bool] | None:
    """Which standard stream this is, and whether it is the binary layer."""
    for name in _STREAMS:
        for stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
            if stream is file or getattr(stream, "buffer", None) is file:
                return name, stream is not file
    return None


def _stream(file: Any, converter: Converter) -> Reduction:
    if (stream := standard_stream(file)) is None:
        return NotImplemented
    converter.note("standard-stream", file)
    return _rebuild.standard_stream, stream


def _file(file: Any, converter: Converter) -> Reduction:
    if standard_stream(file) is not None:
        return _stream(file, converter)
    buffered = file.buffer if type(file) is io.TextIOWrapper else file
    raw = buffered.raw if type(buffered) in _BUFFERED else buffered
    if type(raw) is not io.FileIO:
        raise Unsendable("open-file")
    mode = raw.mode if file is buffered else raw.mode.replace("b", "")
    converter.note("file", file)
    if file.closed:
        return _rebuild.closed_file, (raw.name, mode)
    if converter.destination is Destination.FILE:
        raise Unsendable("live-only")
    if not raw.mode.startswith("a") and file.writable():
        raise Unsendable("written-file")
    path = _path_of(raw)
    options: dict[str, Any] = {"buffering": 0} if file is raw else {}
    if file is not buffered:
        options.update(encoding=file.encoding, errors=file.errors, newline=python_internals.newline_argument(file))
        options.update(buffering=1 if file.line_buffering else -1)
    return _rebuild.file, (path, mode, _offset(file, path, options) if file.readable() else None, options)


def _path_of(raw: io.FileIO) -> str:
    """A path that leads to this very file now, whatever was renamed and whichever directory is current."""
    status = os.fstat(raw.fileno())
    if stat.S_ISREG(status.st_mode) or os.path.samestat(status, os.stat(os.devnull)):
        named = [] if isinstance(raw.name, int) else [os.path.abspath(os.fsdecode(raw.name))]
        for path in [*named, os.path.realpath(f"/dev/fd/{raw.fileno()}")]:
            if not path.startswith(("/dev/fd/", "/proc/")) and os.path.exists(path):  # noqa: SIM102
                if os.path.samestat(status, os.stat(path)):
                    return path
    raise Unsendable("open-file")


def _offset(file: Any, path: str, options: dict[str, Any]) -> int:
    try:
        return file.tell()
    except OSError:
        pass
    # A text file that is being iterated won't tell. Count what is left, find that place, and put it back.
    with open(path, **options) as twin:
        consumed = _characters_left(twin) - _characters_left(file)
        twin.seek(0)
        while consumed:
            consumed -= len(twin.read(min(consumed, 1 << 20)))
        return file.seek(twin.tell())


def _characters_left(file: Any) -> int:
    return sum(map(len, iter(functools.partial(file.read, 1 << 20), "")))


def _temporary_file_closer(closer: Any, converter: Converter) -> Reduction:
    """The file is still the sender's to delete."""
    return then(_rebuild.blank, (type(closer), (), {}), _rebuild.set_fields, {**vars(closer), "delete": False})


BY_TYPE: dict[type, Conversion] = {python_internals.temporary_file_closer_type(): _temporary_file_closer}


def for_class(cls: type) -> Conversion | None:
    if cls in (io.TextIOWrapper, io.FileIO, *_BUFFERED):
        return _file
    # A notebook or a test runner has stream classes of its own. StringIO and its like hold their own text.
    is_stream = issubclass(cls, io.IOBase) and not issubclass(cls, io.StringIO | io.BytesIO)
    return _stream if is_stream and not pickles_itself(cls, io.TextIOWrapper) else None
