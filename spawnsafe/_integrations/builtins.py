"""memoryview: a view of a read-only memory map is made again on the receiver's map."""

from __future__ import annotations

import mmap
from typing import Any

from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Converter, Reduction


def _view(view: memoryview, converter: Converter) -> Reduction:
    try:
        owner: Any = view.obj
    except ValueError:  # it has been released
        return NotImplemented
    memory = getattr(owner, "_mmap", owner)  # that of a numpy.memmap
    if not isinstance(memory, mmap.mmap) or converter.destination.outlives_process:
        return NotImplemented
    from spawnsafe._pickling import mapped_memory
    from spawnsafe._platform.open_files import address_of

    is_plain = view.c_contiguous and view.nbytes and len(view.format) == 1
    if not is_plain or not (mapped_memory.is_read_only(memory) or mapped_memory.is_unwritten_copy(memory, converter)):
        return NotImplemented
    if (place := mapped_memory.place_of(memory, converter)) is None:
        return NotImplemented
    path, whole = place
    start = whole.start + address_of(view) - address_of(memory)
    part = range(start, start + view.nbytes)
    converter.note("reopened", view)
    mapped = mapped_memory.Mapper.of(converter).view(path, whole, part, mmap.ACCESS_READ)
    return _slice, (*(mapped or ()), view.nbytes, view.format, view.shape)


def _slice(memory: mmap.mmap, offset: int, size: int, item_format: Any, shape: tuple[int, ...]) -> memoryview:
    return memoryview(memory)[offset : offset + size].cast(item_format, shape)


registry.register_conversion(memoryview, _view)
