"""The table of conversions. A new type is one short function in its family's file, and one entry there.

A family has `BY_TYPE` for exact types, `by_shape(cls)` for others, or both.
"""

from __future__ import annotations

import copyreg

from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Call as Call
from spawnsafe._pickling.converter import Conversion, Converter
from spawnsafe._pickling.converter import Reduction as Reduction
from spawnsafe._pickling.reducers import (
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


def find_conversion(cls: type, converter: Converter) -> Conversion | None:
    """Called once for each type in a pass. None leaves the type to pickle."""
    return registry.find(cls, converter, _built_in(cls, converter))


def _built_in(cls: type, converter: Converter) -> Conversion | None:
    if cls in copyreg.dispatch_table and cls not in CODE_CONVERSIONS:
        return None
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls in converter.dispatch_table:
        return tensors.by_shape(cls)
    return next(filter(None, (family.by_shape(cls) for family in _BY_SHAPE)), None)


def find_code_conversion(cls: type, converter: Converter) -> Conversion | None:
    return CODE_CONVERSIONS.get(cls) or (None if cls in converter.dispatch_table else classes.by_shape(cls))
