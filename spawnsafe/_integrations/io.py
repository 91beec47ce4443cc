"""Compressed files: a gzip, bz2, lzma or zstd reader, or a text file on one, is opened again at its position.

They are all here because their classes derive from io's, and `gzip.open(path, "rt")` returns one of io's.
"""

from __future__ import annotations

import functools
import io
import sys
from typing import Any

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable
from spawnsafe._upstream import python_internals

# Each module's reader, and the attribute in which it keeps the compressed file.
_READERS = {
    "gzip": ("GzipFile", "fileobj"),
    "bz2": ("BZ2File", "_fp"),
    "lzma": ("LZMAFile", "_fp"),
    "compression.zstd": ("ZstdFile", "_fp"),
}


def _compressed_file(reader: Any) -> Any:
    """Return the open file under a compressed reader, or None for any other object."""
    for module, (name, attribute) in _READERS.items():
        if type(reader) is getattr(sys.modules.get(module), name, None) and not reader.closed:
            if reader.writable():
                raise Unsendable("written-handle")
            return getattr(reader, attribute)
    return None


def _path(reader: Any) -> str | None:
    file = _compressed_file(reader)
    if type(file) not in (io.BufferedReader, io.FileIO):
        return None
    path = reopening.path_of_descriptor(file.fileno(), file.name)
    try:
        with type(reader)(path) as twin:
            twin.read(1)
    except Exception:  # the reader has options, such as a raw format, or began in the middle of the file
        return None
    return path


def _reader(reader: Any, converter: Converter) -> Reduction:
    if converter.destination.outlives_process or type(reader) in converter.dispatch_table:
        return NotImplemented
    if (path := _path(reader)) is None:
        return NotImplemented
    converter.note("reopened", reader)
    return reopening.at_position, (Call(type(reader), reopening.same_file(path)), reader.tell())


@reopening.reopens(io.TextIOWrapper)
def _text(text: Any, converter: Converter) -> Call | None:
    if (path := _path(text.buffer)) is None:
        return None
    cls, options = type(text.buffer), (text.encoding, text.errors, python_internals.newline_argument(text))
    try:
        position = text.tell()
    except OSError:
        with io.TextIOWrapper(cls(path), *options) as twin:
            position = _position_while_iterated(text, twin)
    return Call(reopening.at_position, Call(io.TextIOWrapper, Call(cls, reopening.same_file(path)), *options), position)


def _position_while_iterated(text: io.TextIOWrapper, twin: io.TextIOWrapper) -> int:
    """A text file that is being iterated won't tell. Count what is left of it, find that place, and put it back."""
    consumed = _characters_left(twin) - _characters_left(text)
    twin.seek(0)
    while consumed:
        consumed -= len(twin.read(min(consumed, 1 << 20)))
    return text.seek(twin.tell())


def _characters_left(text: io.TextIOWrapper) -> int:
    return sum(map(len, iter(functools.partial(text.read, 1 << 20), "")))


registry.register_conversion(io.BufferedIOBase, _reader, subclasses=True)
