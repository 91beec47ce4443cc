"""ctypes: with fork's start, an array, structure or value that lies in shared memory stays there."""

from __future__ import annotations

import ctypes
import operator
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling import mapped_memory, registry
from spawnsafe._pickling.converter import Call, Converter, Reduction, then
from spawnsafe._upstream import mp_internals, python_internals


def _data(data: Any, converter: Converter) -> Reduction:
    if mp_internals.is_shared_ctype(data):  # multiprocessing sends its own
        return NotImplemented
    if (memory := mapped_memory.shared_buffer(ctypes.addressof(data), ctypes.sizeof(data), converter)) is None:
        return NotImplemented
    (type(data) * 0)().__reduce__()  # raises if the type holds a pointer
    converter.note("mapped", data)
    return then(_over, (_type(type(data)), memory), _rebuild.set_fields, getattr(data, "__dict__", None) or None)


def _type(cls: Any) -> Any:
    """Return what loads as a type. One that was made by multiplying has no name to be found under."""
    is_product = cls.__base__ is ctypes.Array and cls is cls._type_ * cls._length_
    return Call(operator.mul, _type(cls._type_), cls._length_) if is_product else cls


def _over(cls: Any, memory: memoryview) -> Any:
    return cls.from_buffer(memory)


registry.register_conversion(python_internals.ctypes_data_type(), _data, subclasses=True)
