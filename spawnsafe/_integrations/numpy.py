"""NumPy: arrays in shared memory or in a memory map are mapped again, and `.npz` archives are opened again."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any

import numpy

from spawnsafe import _rebuild
from spawnsafe._pickling import mapped_memory, registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable, then
from spawnsafe._platform import open_files

# What a memmap knows of its file.
_MAP_FIELDS = ("_mmap", "filename", "offset", "mode")


def _array(array: Any, converter: Converter) -> Reduction:
    if array.base is None or not converter.destination.is_child:
        return NotImplemented
    memory, owner = _backing(array)
    if memory is None or not array.size or array.dtype.hasobject:
        return NotImplemented
    if type(array) is not numpy.ndarray and reopening.user_pickles(type(array), numpy.ndarray, converter):
        return NotImplemented
    if converter.start.has_parents_state and (shared := _share(array, converter)):
        converter.note("mapped", array)
        return shared
    if not isinstance(memory, mmap.mmap) or not (type(array) is numpy.ndarray or isinstance(array, numpy.memmap)):
        return NotImplemented
    is_writable = owner is not None and owner.mode in ("r+", "w+")
    if is_writable and array.flags.writeable:
        converter.note("private-map", array)
    shows_its_file = is_writable or mapped_memory.is_read_only(memory)
    # Where the array can't be mapped, pickle copies it.
    with contextlib.suppress(OSError, Unsendable):
        if _keeps_its_layout(array) and (shows_its_file or mapped_memory.is_unwritten_copy(memory, converter)):
            return _map_again(array, memory, converter)
    return NotImplemented


def _backing(array: Any) -> tuple[Any, Any]:
    """Return what holds an array's memory, unless NumPy does, and the memmap that was made on it, if there is one."""
    owner = None
    while isinstance(array, numpy.ndarray | memoryview):
        owner = array if isinstance(array, numpy.memmap) else owner
        array = array.obj if isinstance(array, memoryview) else array.base
    return array, owner


def _keeps_its_layout(array: Any) -> bool:
    """Pickle makes an array contiguous and native. Of that, only a memmap's strides are worth a difference."""
    return array.dtype.isnative and array.flags.aligned and (array.flags.forc or isinstance(array, numpy.memmap))


def _extent(array: Any) -> range:
    """Return the addresses that an array's items lie in, counted from its first item."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    return range(sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + array.itemsize)


def _share(array: Any, converter: Converter) -> Reduction | None:
    if (found := mapped_memory.Mapper.of(converter).shared_view(array.ctypes.data)) is None:
        return None
    fields = getattr(array, "__dict__", {})
    if isinstance(array, numpy.memmap):
        fields = {name: value for name, value in fields.items() if name not in _MAP_FIELDS}
    layout = (array.dtype, array.shape, array.strides, array.flags.writeable)
    return then(_view, (type(array), *found, *layout), _rebuild.set_fields, fields or None)


def _map_again(array: Any, memory: mmap.mmap, converter: Converter) -> Reduction:
    if (place := mapped_memory.place_of(memory, converter)) is None:
        return NotImplemented
    path, whole = place
    first, extent = whole.start + array.ctypes.data - open_files.address_of(memory), _extent(array)
    # Pickle's copy could be written to. With fork's start nothing needs that, so it is dropped where it has a price.
    is_read_only = open_files.CHARGES_COPY_ON_WRITE and converter.start.has_parents_state and not array.flags.writeable
    access = mmap.ACCESS_READ if is_read_only else mmap.ACCESS_COPY
    part = range(first + extent.start, first + extent.stop)
    if (view := mapped_memory.Mapper.of(converter).view(path, whole, part, access)) is None:
        return NotImplemented
    converter.note("mapped", array)
    layout = (array.dtype, array.shape, array.strides, not is_read_only)
    return _view, (type(array), view[0], view[1] - extent.start, *layout)


def _view(cls: Any, memory: Any, offset: int, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    # On a file it is a memmap underneath, whose mode says later whether it may be mapped again.
    is_of_file = isinstance(memory, mapped_memory.FileMap)
    first_class = numpy.memmap if is_of_file and not issubclass(cls, numpy.memmap) else cls
    array: Any = numpy.ndarray.__new__(first_class, shape, dtype, memory, offset, strides)
    if is_of_file:
        array._mmap, array.filename, array.offset = memory, memory.path, memory.start + offset
        array.mode = {mmap.ACCESS_READ: "r", mmap.ACCESS_WRITE: "r+", mmap.ACCESS_COPY: "c"}[memory.access]
    array.flags.writeable = writeable
    return array if cls is first_class else numpy.ndarray.view(array, cls)


@reopening.reopens(numpy.lib.npyio.NpzFile)
def _archive(archive: Any, converter: Converter) -> Call | None:
    if archive.zip is None:
        return None
    path = reopening.path_of_descriptor(archive.zip.fp.fileno(), archive.zip.filename)
    settings = {name: getattr(archive, name) for name in ("allow_pickle", "pickle_kwargs", "max_header_size")}
    return Call(_open_archive, reopening.same_file(path), settings)


def _open_archive(path: str, settings: dict[str, Any]) -> Any:
    return numpy.lib.npyio.NpzFile(open(path, "rb"), own_fid=True, **settings)


registry.register_conversion(numpy.ndarray, _array, subclasses=True)
