"""Arrow: files open for reading, their readers, and tables that are mapped from them, are opened again."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any

import pyarrow

from spawnsafe._pickling import mapped_memory, registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable


@reopening.reopens(pyarrow.MemoryMappedFile, pyarrow.OSFile)
def _file(file: Any, converter: Converter) -> Call:
    if file.closed:
        return Call(reopening.closed, Call(pyarrow.BufferReader, b""))
    if file.writable():
        raise Unsendable("written-handle")
    opener = pyarrow.memory_map if type(file) is pyarrow.MemoryMappedFile else pyarrow.OSFile
    opened = Call(opener, reopening.same_file(reopening.path_of_descriptor(file.fileno())))
    return Call(reopening.at_position, opened, file.tell())


@reopening.reopens(pyarrow.ipc.RecordBatchFileReader)
def _reader(reader: Any, converter: Converter) -> Call:
    columns = reader.get_batch(0).columns if reader.num_record_batches else []
    paths = (_place(buffer, converter) for column in columns for buffer in column.buffers() if buffer)
    if place := next(filter(None, paths), None):
        path = place[0]
    else:  # the batches are compressed, or the file is not mapped
        path = reopening.path_by_content(_fingerprint(reader), _fingerprint_of_file, b"ARROW1", converter)
    return Call(pyarrow.ipc.open_file, Call(pyarrow.memory_map, reopening.same_file(path)))


def _fingerprint(reader: Any) -> object:
    count = reader.num_record_batches
    return count, *(hash(reader.get_batch(index).serialize().to_pybytes()) for index in (0, count - 1) if count)


def _fingerprint_of_file(path: str) -> object:
    with pyarrow.memory_map(path) as file:
        return _fingerprint(pyarrow.ipc.open_file(file))


def _place(buffer: Any, converter: Converter) -> tuple[str, int] | None:
    """Return the file that a read-only buffer is mapped from, and its offset there."""
    if buffer.is_mutable or not buffer.is_cpu:
        return None
    found = reopening.files_in_use(converter).mapped_at(buffer.address)
    return None if found is None or found.file.is_deleted else (found.file.path, found.offset)


def _buffer(buffer: Any, converter: Converter) -> Reduction:
    """Tables and arrays pickle as their buffers, so this keeps all of them from being copied."""
    with contextlib.suppress(OSError, Unsendable):
        if converter.destination.is_child and buffer.size and (place := _place(buffer, converter)):
            path, start = place
            whole, part = range(os.path.getsize(path)), range(start, start + buffer.size)
            # Shared memory and other scratch files change under a reader, where pickle would have made a snapshot.
            if converter.once((_is_arrow_file, path), lambda: _is_arrow_file(path)):
                view = mapped_memory.Mapper.of(converter).view(path, whole, part, mmap.ACCESS_READ)
                converter.note("mapped", buffer)
                return _slice, (*(view or ()), buffer.size)
    return NotImplemented


def _is_arrow_file(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(6).startswith((b"ARROW1", b"\xff\xff\xff\xff"))


def _slice(memory: mmap.mmap, offset: int, size: int) -> Any:
    return pyarrow.py_buffer(memory).slice(offset, size)


def _parquet_file(file: Any, converter: Converter) -> Call | None:
    path = reopening.path_by_content(_footer(file), _footer_of_file, b"PAR1", converter)
    # The options are not kept, but those that change the data show in the schema.
    fields = [field.name for field in file.schema_arrow if pyarrow.types.is_dictionary(field.type)]
    options = {"read_dictionary": fields or None, "common_metadata": file.common_metadata}
    with pyarrow.parquet.ParquetFile(path, **options) as twin:
        if not twin.schema_arrow.equals(file.schema_arrow):
            raise Unsendable("hidden-state")
    return Call(reopening.construct, type(file), pyarrow.parquet.ParquetFile, (reopening.same_file(path),), options)


def _footer(file: Any) -> bytes:
    sink = pyarrow.BufferOutputStream()
    file.metadata.write_metadata_file(sink)
    return sink.getvalue().to_pybytes()


def _footer_of_file(path: str) -> bytes:
    with pyarrow.parquet.ParquetFile(path) as file:
        return _footer(file)


reopening.reopens("pyarrow.parquet.core.ParquetFile", subclasses=True)(_parquet_file)
registry.register_conversion(pyarrow.Buffer, _buffer)
