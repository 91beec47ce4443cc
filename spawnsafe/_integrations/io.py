"""Compressed files: a gzip, bz2, lzma or zstd reader, or a buffer or text file on one, is opened again where it was.

They are all here because their classes derive from io's, and `gzip.open(path, "rt")` returns one of io's.
"""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from spawnsafe._pickling import registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Unsendable
from spawnsafe._platform import open_files
from spawnsafe._upstream import python_internals

# Each reader, and the attribute in which it keeps the compressed file.
_READERS = {
    "gzip.GzipFile": "fileobj",
    "bz2.BZ2File": "_fp",
    "lzma.LZMAFile": "_fp",
    "compression.zstd._zstdfile.ZstdFile": "_fp",
}


@reopening.reopens(io.TextIOWrapper, io.BufferedReader)
@reopening.reopens(*_READERS, subclasses=True)
def _stream(stream: Any, converter: Converter) -> Call | None:
    reader, layers = _unwrap(stream)
    base = next((cls for cls in type(reader).__mro__ if registry.full_name(cls) in _READERS), None)
    if base is None:
        return None
    opener = functools.partial(_open, type(reader), base, layers)
    if reader.closed:
        return Call(reopening.closed, Call(opener, os.devnull))
    if reader.writable():
        raise Unsendable("written-handle")
    file = getattr(reader, _READERS[registry.full_name(base)])
    if type(file) not in (io.BufferedReader, io.FileIO):
        return None
    path = reopening.path_of_descriptor(file.fileno(), file.name)
    decompress = sys.modules[base.__module__].open  # unlike GzipFile, this takes a file in a path's place
    with open_files.second_reader(file.fileno(), path) as source:
        # The two differ if the reader has options, such as a raw format, or began in the middle of the file.
        with decompress(source) as second_reader:
            second_reader.seek(reader.tell())
            ahead = reader.peek(1)
            if second_reader.read(len(ahead) or 1) != ahead:
                raise Unsendable("hidden-state")
        source.seek(0)
        position = reopening.position_in(stream, lambda: _wrap(decompress(source), layers))
    return Call(reopening.at_position, Call(opener, reopening.same_file(path)), position)


def _unwrap(stream: Any) -> tuple[Any, list[Callable[[Any], Any]]]:
    """Return the stream under any text and buffer layers, and what adds those again, innermost first."""
    if type(stream) is io.TextIOWrapper:
        reader, layers = _unwrap(stream.buffer)
        newline = python_internals.newline_argument(stream)
        return reader, [
            *layers,
            functools.partial(io.TextIOWrapper, encoding=stream.encoding, errors=stream.errors, newline=newline),
        ]
    return (stream.raw, [io.BufferedReader]) if type(stream) is io.BufferedReader else (stream, [])


def _open(cls: type, base: type, layers: list[Callable[[Any], Any]], path: str) -> Any:
    return _wrap(reopening.construct(cls, base, (path,), {}), layers)


def _wrap(stream: Any, layers: list[Callable[[Any], Any]]) -> Any:
    for layer in layers:
        stream = layer(stream)
    return stream
