"""Arrow: files open for reading are opened again, and so are the readers and tables of a mapped file."""

from __future__ import annotations

import contextlib
import mmap
import os
from typing import Any

import pyarrow

from spawnsafe._pickling import mapped_memory, registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable
from spawnsafe._project.reimport.libraries import register_writer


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
    """A reader tells neither its file nor its options. Those of a mapped one show in where its batches lie."""
    places = [_place(buffer, converter) for buffer in _first_buffers(reader)]
    path = next((place[0] for place in places if place), None)
    if path is None or not _is_arrow_file(path, converter):  # the batches are compressed, or the file is not mapped
        raise Unsendable("unknown-file")
    with pyarrow.memory_map(path) as file:
        start, second_reader = file.read_buffer(1).address, pyarrow.ipc.open_file(file)
        expected = [(path, buffer.address - start) for buffer in _first_buffers(second_reader)]
        if places != expected or not second_reader.schema.equals(reader.schema):
            raise Unsendable("hidden-state")
    return Call(pyarrow.ipc.open_file, Call(pyarrow.memory_map, reopening.same_file(path)))


def _first_buffers(reader: Any) -> list[Any]:
    columns = reader.get_batch(0).columns if reader.num_record_batches else []
    return [buffer for column in columns for buffer in column.buffers() if buffer]


def _place(buffer: Any, converter: Converter) -> tuple[str, int] | None:
    """Return the file that a read-only buffer is mapped from, and its offset there."""
    found = None if buffer.is_mutable else reopening.files_in_use(converter).mapped_at(buffer.address)
    return None if found is None or found.file.is_deleted else (found.file.path, found.offset)


def _buffer(buffer: Any, converter: Converter) -> Reduction:
    """Tables and arrays pickle as their buffers, so this keeps all of them from being copied."""
    if not converter.destination.is_child or not buffer.size or not buffer.is_cpu:
        return NotImplemented
    memory = mapped_memory.shared_buffer(buffer.address, buffer.size, converter)
    with contextlib.suppress(OSError, Unsendable):
        # A scratch file changes under a reader, where pickle would have made a snapshot.
        if not memory and (place := _place(buffer, converter)) and _is_arrow_file(place[0], converter):
            path, start = place
            whole, part = range(os.path.getsize(path)), range(start, start + buffer.size)
            view = mapped_memory.Mapper.of(converter).view(path, whole, part, mmap.ACCESS_READ)
            memory = Call(mapped_memory.part_of, *(view or ()), buffer.size)
    if memory is None:
        return NotImplemented
    converter.note("mapped", buffer)
    return pyarrow.py_buffer, (memory,)


def _is_arrow_file(path: str, converter: Converter) -> bool:
    def begins_as_one() -> bool:
        with open(path, "rb") as file:
            return file.read(6).startswith((b"ARROW1", b"\xff\xff\xff\xff"))

    in_use = reopening.files_in_use(converter)
    return converter.once((_is_arrow_file, path), lambda: not in_use.is_locked(path) and begins_as_one())


registry.register_conversion(pyarrow.Buffer, _buffer)


register_writer("pyarrow.parquet", "ParquetWriter.__init__")
register_writer("pyarrow.feather", "write_feather")
register_writer("pyarrow.csv", "write_csv")
