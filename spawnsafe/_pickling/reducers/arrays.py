"""Large arrays, whose memory travels beside the stream so that ranks can map it and need not copy it."""

from __future__ import annotations

import pickle
from typing import Any

from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction
from spawnsafe._pickling.inspection import definer

_LARGE = 1 << 16


def _array(array: Any, converter: Converter) -> Reduction:
    if not converter.destination.has_attachments or array.nbytes < _LARGE:
        return NotImplemented
    reduction = array.__reduce_ex__(5)
    if not isinstance(reduction, tuple):
        return reduction
    function, args, *rest = reduction
    return (
        function,
        tuple(_attach(arg, converter) if type(arg) is pickle.PickleBuffer else arg for arg in args),
        *rest,
    )


def _attach(buffer: pickle.PickleBuffer, converter: Converter) -> Call:
    function, args = converter.attach(id(buffer), buffer)
    return Call(function, *args)


def by_shape(cls: type) -> Conversion | None:
    return _array if definer(cls, "__array_interface__") and definer(cls, "nbytes") else None
