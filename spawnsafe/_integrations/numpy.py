"""NumPy: arrays in shared memory or in a memory map are mapped again, and `.npz` archives are opened again.

With the parent's state, a view stays a view, a subclass keeps its attributes, and children print arrays and
handle floating-point errors as the parent does.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy

from spawnsafe import _rebuild
from spawnsafe._base.inspection import instance_dict
from spawnsafe._pickling import identities, mapped_memory, registry, reopening
from spawnsafe._pickling.converter import Call, Converter, Reduction, Unsendable, by_fields, then
from spawnsafe._pickling.reducers import subclasses
from spawnsafe._platform import open_files
from spawnsafe._state import providers

# What a memmap knows of its file.
_MAP_FIELDS = ("_mmap", "filename", "offset", "mode")
# The attributes of the object that stands between a sliding window and its array.
_STRIDE_TRICK = {"__array_interface__", "base"}
# A payload takes so many bytes of arrays for the sake of small views of them.
_ALLOWANCE = 1 << 24


def _any_array(array: Any, converter: Converter) -> Reduction:
    if (reduction := _array(array, converter)) is not NotImplemented:
        return reduction
    return NotImplemented if type(array) is numpy.ndarray else _subclass(array, converter)


def _array(array: Any, converter: Converter) -> Reduction:
    if array.base is None or not converter.destination.is_child:
        return NotImplemented
    if not array.size or array.dtype.hasobject:
        return NotImplemented
    *arrays, memory = _bases(array)
    if memory is None:
        return _view_of_array(array, arrays[-1], converter)
    if type(array) is not numpy.ndarray and reopening.user_pickles(type(array), numpy.ndarray, converter):
        return NotImplemented
    if converter.start.has_parents_state and (shared := _share(array, converter)):
        converter.note("mapped", array)
        return shared
    if converter.start.has_parents_state and type(memory) is getattr(sys.modules.get("torch"), "Tensor", None):
        return _view_of_tensor(array, memory, converter)
    if not isinstance(memory, mmap.mmap) or not (type(array) is numpy.ndarray or isinstance(array, numpy.memmap)):
        return NotImplemented
    modes = [each.mode for each in arrays if isinstance(each, numpy.memmap)]
    is_writable = bool(modes) and modes[-1] in ("r+", "w+")
    if is_writable and array.flags.writeable:
        converter.note("private-map", array)
    shows_its_file = is_writable or mapped_memory.is_read_only(memory)
    # Where the array can't be mapped, pickle copies it.
    with contextlib.suppress(OSError, Unsendable):
        may_map = converter.start.has_parents_state or _keeps_its_layout(array)
        if may_map and (shows_its_file or mapped_memory.is_unwritten_copy(memory, converter)):
            return _map_again(array, memory, converter)
    return NotImplemented


def _subclass(array: Any, converter: Converter) -> Reduction:
    """Send the attributes of a subclass's instance, which NumPy's pickle drops."""
    cls = type(array)
    if reopening.user_pickles(cls, numpy.ndarray, converter):
        return NotImplemented
    # A copy has no file, and a masked array's pickle has its mask.
    left_out = _MAP_FIELDS if issubclass(cls, numpy.memmap) else ("_mask",) if hasattr(cls, "hardmask") else ()
    attributes = {name: value for name, value in instance_dict(array).items() if name not in left_out}
    return subclasses.with_attributes(array, attributes, converter)


def _dtype(dtype: Any, converter: Converter) -> Reduction:
    """Keep `array.dtype is numpy.dtype("float32")` true. Pickle makes a copy."""
    return (numpy.dtype, (dtype.char,)) if dtype.isbuiltin == 1 and converter.is_like_fork else NotImplemented


def _vectorized(function: Any, converter: Converter) -> Reduction:
    """Leave out the ufuncs that calls have cached, which can't be pickled."""
    if not vars(function).get("_ufunc"):
        return NotImplemented
    converter.note("cache", function)
    return by_fields(function, {**vars(function), "_ufunc": {}})


def _view_of_array(array: Any, base: Any, converter: Converter) -> Reduction:
    if not converter.start.has_parents_state or not (type(array) is type(base) is numpy.ndarray):
        return NotImplemented
    address, arrives_as_it_is = base.ctypes.data, _keeps_its_layout(base) and base.flags.writeable
    if not (arrives_as_it_is and _is_worth_sending(address, base.nbytes, array, converter)):
        return NotImplemented
    return _view, (numpy.ndarray, base, array.ctypes.data - address, *_layout(array))


def _view_of_tensor(array: Any, tensor: Any, converter: Converter) -> Reduction:
    storage = tensor.untyped_storage()
    # Sharing a storage would move it away from under the parent's array.
    if (converter.start.shares_arguments and not storage.is_shared()) or type(array) is not numpy.ndarray:
        return NotImplemented
    if not (storage.is_shared() or _is_worth_sending(storage.data_ptr(), storage.nbytes(), array, converter)):
        return NotImplemented
    return _view, (numpy.ndarray, Call(_bytes_of, storage), array.ctypes.data - storage.data_ptr(), *_layout(array))


def _is_worth_sending(address: int, size: int, view: Any, converter: Converter) -> bool:
    """False for a small view of an array or storage, once the allowance is used up, unless that has been sent."""
    if size <= 2 * view.nbytes or ("memory", address, size) in converter.attachments:
        return True
    allowed, left = converter.once(_is_worth_sending, lambda: (set(), [_ALLOWANCE]))
    if address not in allowed and size <= left[0]:
        allowed.add(address)
        left[0] -= size
    return address in allowed


def _bytes_of(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _layout(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, array.strides, array.flags.writeable


def _bases(array: Any) -> Iterator[Any]:
    """Yield an array and each one that it is a view of. Then yield what holds the memory, or None if NumPy does."""
    while isinstance(array, numpy.ndarray | memoryview) or instance_dict(array).keys() == _STRIDE_TRICK:
        yield array
        array = array.obj if isinstance(array, memoryview) else array.base
    yield array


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
    return then(_view, (type(array), *found, *_layout(array)), _rebuild.set_fields, fields or None)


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


def _capture() -> providers.Parts:
    return providers.Parts(
        seterr=Call(functools.partial(numpy.seterr, **numpy.geterr())),
        set_printoptions=Call(functools.partial(numpy.set_printoptions, **numpy.get_printoptions())),
    )


identities.register_nan("numpy")  # pandas has it for a blank
providers.register_parts("numpy", _capture)
registry.register_conversion(numpy.ndarray, _any_array, subclasses=True)
registry.register_conversion(numpy.dtype, _dtype, subclasses=True)
registry.register_conversion(numpy.vectorize, _vectorized)
