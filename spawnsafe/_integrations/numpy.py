"""NumPy: memory-mapped arrays are mapped again and not copied, and `.npz` archives are opened again."""

from __future__ import annotations

import contextlib
import mmap
from typing import Any

import numpy

from spawnsafe._pickling import mapped_memory, registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable
from spawnsafe._platform import open_files


def _array(array: Any, converter: Converter) -> Reduction:
    if array.base is None or not converter.destination.is_child:
        return NotImplemented
    memory, owner = _backing(array)
    if memory is None or not array.size or array.dtype.hasobject:
        return NotImplemented
    if reopening.user_pickles(type(array), numpy.ndarray, converter):
        return NotImplemented
    is_writable = owner is not None and owner.mode in ("r+", "w+") and array.flags.writeable
    is_shared = is_writable and converter.start.has_parents_state
    # Where the array can't be mapped, pickle copies it.
    with contextlib.suppress(OSError, Unsendable):
        if (is_shared or _keeps_its_layout(array)) and (call := _map_again(array, memory, owner, is_shared, converter)):
            converter.note("shared-map" if is_shared else "mapped", array)
            if is_writable and not is_shared:
                converter.note("private-map", array)
            return call.function, call.args
    if is_writable:
        converter.note("copied-map" if is_shared else "private-map", array)
    return NotImplemented


def _backing(array: Any) -> tuple[mmap.mmap | None, Any]:
    """Return the map that holds an array's memory, and the memmap that was made on it, if there is one."""
    owner = None
    while isinstance(array, numpy.ndarray | memoryview):
        owner = array if isinstance(array, numpy.memmap) else owner
        array = array.obj if isinstance(array, memoryview) else array.base
    return array if isinstance(array, mmap.mmap) else None, owner


def _keeps_its_layout(array: Any) -> bool:
    """Pickle makes an array contiguous and native. Of that, only a memmap's strides are worth a difference."""
    return array.dtype.isnative and array.flags.aligned and (array.flags.forc or isinstance(array, numpy.memmap))


def _map_again(array: Any, memory: mmap.mmap, owner: Any, is_shared: bool, converter: Converter) -> Call | None:
    shows_its_file = mapped_memory.is_read_only(memory) or (owner is not None and owner.mode in ("r+", "w+"))
    if not (shows_its_file or mapped_memory.is_unwritten_copy(memory, converter)):
        return None
    if (place := mapped_memory.place_of(memory, converter)) is None:
        return None
    path, whole = place
    first = whole.start + array.ctypes.data - open_files.address_of(memory)
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    part = range(first + sum(r for r in reaches if r < 0), first + sum(r for r in reaches if r > 0) + array.itemsize)
    access = mmap.ACCESS_WRITE if is_shared else mmap.ACCESS_COPY
    if (view := mapped_memory.Mapper.of(converter).view(path, whole, part, access)) is None:
        return None
    return Call(_view, type(array), view[0], view[1] + first - part.start, array.dtype, array.shape, array.strides)


def _view(cls: Any, memory: mapped_memory.FileMap, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    map_class = cls if issubclass(cls, numpy.memmap) else numpy.memmap
    array: Any = numpy.ndarray.__new__(map_class, shape, dtype, memory, offset, strides)
    array._mmap, array.filename, array.offset = memory, memory.path, memory.start + offset
    array.mode = "r+" if memory.access == mmap.ACCESS_WRITE else "c"
    return array if cls is map_class else array.view(cls)


@reopening.reopens(numpy.lib.npyio.NpzFile)
def _archive(archive: Any, converter: Converter) -> Call | None:
    if archive.zip is None:
        return None
    path = reopening.path_of_descriptor(archive.zip.fp.fileno(), archive.zip.filename)
    settings = {name: getattr(archive, name) for name in ("allow_pickle", "pickle_kwargs", "max_header_size")}
    return Call(_open_archive, reopening.same_file(path), settings)


def _open_archive(path: str, settings: dict[str, Any]) -> Any:
    return numpy.lib.npyio.NpzFile(open(path, "rb"), own_fid=True, **settings)


registry.register_conversion(numpy.ndarray, _array)
registry.register_conversion(numpy.memmap, _array, subclasses=True)
