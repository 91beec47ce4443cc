"""The standard streams, and files that another process can open again without disturbing this one."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import sys
import types
from multiprocessing import reduction
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import native_base, pickles_itself
from spawnsafe._pickling import reopening
from spawnsafe._pickling.converter import Conversion, Converter, Reduction, Unsendable, by_fields
from spawnsafe._pickling.destination import Destination
from spawnsafe._platform import open_files, system
from spawnsafe._upstream import python_internals

_STREAMS = ("stdin", "stdout", "stderr")
# The packages whose text streams only ever stand in for the standard ones.
_HOSTS = ("_pytest.capture", "ipykernel.")
_BUFFERED = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def standard_stream(file: object) -> tuple[str, bool] | None:
    """Return which standard stream this is, and whether it is the binary layer."""
    for name in _STREAMS:
        for stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
            if stream is file or getattr(stream, "buffer", None) is file:
                return name, stream is not file
    # A library's log handler keeps the stream of its import, even after the host has put another in its place.
    if issubclass(type(file), io.TextIOBase) and type(file).__module__.startswith(_HOSTS):
        return "stdout" if vars(file).get("name") == "stdout" else "stderr", False
    return None


def is_redirection(file: Any) -> bool:
    """Whether this is a file that has taken the place of a standard stream, as with `redirect_stdout`."""
    with contextlib.suppress(OSError, ValueError):  # it has no descriptor, or is closed
        is_text = system.HAS_FORK and type(file) is io.TextIOWrapper
        return is_text and (file is sys.stdout or file is sys.stderr) and file.fileno() > 2
    return False


def is_abstract_stream(cls: type) -> bool:
    """Whether a class derives from one of `io`'s abstract ones, which hold nothing themselves."""
    return issubclass(cls, io.IOBase) and native_base(cls).__name__.endswith("IOBase")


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
    is_null = _is_null_device(raw)
    if not raw.mode.startswith("a") and file.writable() and not is_null:
        raise Unsendable("written-file")
    path = os.devnull if is_null else reopening.path_of_descriptor(raw.fileno(), raw.name)
    offset = reopening.position_in(file, lambda: _second_reader(file, path)) if file.readable() else None
    return _rebuild.file, (path, mode, offset, _options(file))


def with_shared_position(file: Any, converter: Converter) -> Reduction:
    """Send a regular file that is open only for writing as its descriptor, so that no process writes over another."""
    raw = getattr(buffered := getattr(file, "buffer", file), "raw", buffered)
    if not system.HAS_FORK or type(raw) is not io.FileIO or file.closed:
        return NotImplemented
    is_written = raw.mode in ("wb", "xb") and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
    if not (is_redirection(file) or (is_written and not standard_stream(file))):
        return NotImplemented
    descriptor = reduction.DupFd(raw.fileno())  # type: ignore[attr-defined, unused-ignore]
    return _open_descriptor, (descriptor, raw.name, "wb" if file is buffered else "w", _options(file))


def _open_descriptor(descriptor: Any, name: Any, mode: str, options: dict[str, Any]) -> Any:
    return open(name if isinstance(name, str | bytes) else "", mode, opener=lambda *_: descriptor.detach(), **options)


def _options(file: Any) -> dict[str, Any]:
    if type(file) is not io.TextIOWrapper:
        return {"buffering": 0} if type(file) is io.FileIO else {}
    newline, buffering = python_internals.newline_argument(file), 1 if file.line_buffering else -1
    return {"encoding": file.encoding, "errors": file.errors, "newline": newline, "buffering": buffering}


def _second_reader(file: io.TextIOWrapper, path: str) -> io.TextIOWrapper:
    newline = python_internals.newline_argument(file)
    return io.TextIOWrapper(open_files.second_reader(file.fileno(), path), file.encoding, file.errors, newline)


def _is_null_device(raw: io.FileIO) -> bool:
    status = os.fstat(raw.fileno())
    # On Windows all devices have the same numbers, and only the name tells them apart.
    return os.path.samestat(status, os.stat(os.devnull)) if status.st_ino else raw.name == os.devnull


def _temporary_file_closer(closer: Any, converter: Converter) -> Reduction:
    """Send a temporary file's closer switched off, because the file is still the sender's to delete."""
    return by_fields(closer, {**vars(closer), "delete": False})


def _temporary_file(wrapper: Any, converter: Converter) -> Reduction:
    """Send a temporary file without the methods that it has cached, since a placeholder for its file has none."""
    converter.note("forwarding", wrapper)
    state = {name: value for name, value in vars(wrapper).items() if type(value) is not types.FunctionType}
    return by_fields(wrapper, state)


BY_TYPE: dict[type, Conversion] = {
    python_internals.temporary_file_closer_type(): _temporary_file_closer,
    python_internals.temporary_file_type(): _temporary_file,
}


def for_class(cls: type) -> Conversion | None:
    if cls in (io.TextIOWrapper, io.FileIO, *_BUFFERED):
        return _file
    # A notebook or a test runner has stream classes of its own. StringIO and its like hold their own text.
    is_stream = issubclass(cls, io.IOBase) and not issubclass(cls, io.StringIO | io.BytesIO)
    return _stream if is_stream and not pickles_itself(cls, io.TextIOWrapper) else None
