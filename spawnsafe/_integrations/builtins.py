"""memoryview: a view of shared memory, or of a read-only memory map, is made again on the receiver's map."""

from __future__ import annotations

import mmap
from typing import Any

from spawnsafe._pickling import mapped_memory, registry
from spawnsafe._pickling.converter import Call, Converter, Reduction
from spawnsafe._platform.open_files import address_of


def _view(view: memoryview, converter: Converter) -> Reduction:
    try:
        item_format = view.format.lstrip("@<")  # ctypes names the byte order
        is_plain = view.c_contiguous and view.nbytes and memoryview(bytes(view.itemsize)).cast(item_format)  # type: ignore[call-overload]
    except (ValueError, TypeError):  # it has been released, or no cast gives its format
        return NotImplemented
    if not is_plain or converter.destination.outlives_process:
        return NotImplemented
    shared = (
        mapped_memory.Mapper.of(converter).shared_view(address_of(view)) if converter.destination.is_child else None
    )
    if (found := shared or _read_only_view(view, converter)) is None:
        return NotImplemented
    converter.note("reopened", view)
    return _cast, (Call(mapped_memory.part_of, *found, view.nbytes), item_format, view.shape, view.readonly)


def _read_only_view(view: memoryview, converter: Converter) -> tuple[Call, int] | None:
    memory = getattr(view.obj, "_mmap", view.obj)  # that of a numpy.memmap
    if not isinstance(memory, mmap.mmap):
        return None
    if not (mapped_memory.is_read_only(memory) or mapped_memory.is_unwritten_copy(memory, converter)):
        return None
    if (place := mapped_memory.place_of(memory, converter)) is None:
        return None
    path, whole = place
    start = whole.start + address_of(view) - address_of(memory)
    access = mmap.ACCESS_READ if view.readonly else mmap.ACCESS_COPY
    return mapped_memory.Mapper.of(converter).view(path, whole, range(start, start + view.nbytes), access)


def _cast(view: memoryview, item_format: Any, shape: tuple[int, ...], readonly: bool) -> memoryview:
    return (view.toreadonly() if readonly else view).cast(item_format, shape)


registry.register_conversion(memoryview, _view)
