"""The table of conversions. A new type is one short function in its family's file, and one entry there.

A family has `BY_TYPE` for exact types, `by_shape(cls)` for others, or both.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

from spawnsafe._payload.call import Call, Reduction
from spawnsafe._payload.conversions import (
    arrays,
    classes,
    files,
    functions,
    modules,
    processes,
    shapes,
    tensors,
    threads,
    torch_programs,
    views,
    weak,
)
from spawnsafe._payload.converter import Conversion, Converter

CODE_CONVERSIONS: dict[type, Conversion] = {**modules.BY_TYPE, **functions.BY_TYPE, **classes.BY_TYPE}
_BY_TYPE: dict[type, Conversion] = {
    **CODE_CONVERSIONS,
    **functions.OUTSIDE_MESSAGES,
    **files.BY_TYPE,
    **processes.BY_TYPE,
    **threads.BY_TYPE,
    **views.BY_TYPE,
    **weak.BY_TYPE,
}
_BY_SHAPE = [classes, modules, tensors, torch_programs, weak, threads, processes, files, arrays, shapes]

_registered: dict[type, Callable[[Any], Reduction]] = {}


def register(cls: type, reducer: Callable[[Any], Reduction]) -> None:
    _registered[cls] = reducer


def find_conversion(cls: type, converter: Converter) -> Conversion | None:
    """Called once for each type in a pass. None leaves the type to pickle."""
    if cls in _registered:
        if converter.destination.is_child:  # for the child's own children, and for its results
            converter.best_effort([Call(register, cls, _registered[cls], label=f"<reducer of {cls.__name__}>")])
        return _use_registered
    if cls in copyreg.dispatch_table and cls not in CODE_CONVERSIONS:
        return None
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls in converter.dispatch_table:
        return tensors.by_shape(cls)
    return next(filter(None, (family.by_shape(cls) for family in _BY_SHAPE)), None)


def find_code_conversion(cls: type, converter: Converter) -> Conversion | None:
    return CODE_CONVERSIONS.get(cls) or (None if cls in converter.dispatch_table else classes.by_shape(cls))


def _use_registered(obj: Any, converter: Converter) -> Reduction:
    converter.note("registered-reducer", obj)
    return _registered[type(obj)](obj)
