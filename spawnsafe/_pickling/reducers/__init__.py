"""The table of conversions. A new type is one short function in its family's file, and one entry there.

A family has `BY_TYPE` for exact types, `for_class(cls)` for the others, or both.
"""

from __future__ import annotations

import copyreg
import functools
import sys
import types

from spawnsafe._base.inspection import has_user_hooks
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import ALWAYS_IMPORTED, Conversion, Converter, Unsendable, first_of
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.reducers import (
    classes,
    files,
    functions,
    instances,
    modules,
    processes,
    subclasses,
    tensors,
    threads,
    torch_programs,
    weak,
)

_CODE_BY_TYPE: dict[type, Conversion] = {**modules.BY_TYPE, **functions.BY_TYPE, **classes.BY_TYPE}
# Instances of these types, or of their subclasses, are all that a message converts.
CODE_TYPES = tuple(_CODE_BY_TYPE)
_BY_TYPE: dict[type, Conversion] = {
    **_CODE_BY_TYPE,
    functools.partial: functions.partial_with_attributes,
    **files.BY_TYPE,
    **instances.BY_TYPE,
    **processes.BY_TYPE,
    **threads.BY_TYPE,
    **weak.BY_TYPE,
}
_FAMILIES = [classes, modules, tensors, torch_programs, weak, threads, processes, files]


def find_conversion(cls: type, converter: Converter) -> Conversion | None:
    """Return the conversion for a class, or None to leave it to pickle. Called once for each class in a pass."""
    return registry.find(cls, converter, _built_in(cls, converter))


def find_code_conversion(cls: type, converter: Converter) -> Conversion | None:
    """Return the conversion for a class in a message."""
    return None if _has_foreign_reducer(cls, converter) else _CODE_BY_TYPE.get(cls) or classes.for_class(cls)


def find_own_hook(cls: type, converter: Converter) -> Conversion | None:
    """Return a conversion that does just what pickle would, but calls a user's hook only once for all passes."""
    if cls is type or cls is types.FunctionType:
        return None
    if cls in converter.dispatch_table:
        return lambda obj, converter: converter.ask(obj, converter.dispatch_table[cls])
    return _ask if has_user_hooks(cls) and not issubclass(cls, type) else None


def _has_foreign_reducer(cls: type, converter: Converter) -> bool:
    """Return whether the program has told pickle or multiprocessing how to send a class. That overrules us."""
    if cls not in converter.dispatch_table or cls in (type, types.FunctionType, types.CodeType, types.MethodType):
        return False
    if converter.destination is Destination.CHILD and cls is getattr(sys.modules.get("torch"), "UntypedStorage", None):
        return False  # the transport calls that reducer, and does so for each child as torch would
    reducer = converter.dispatch_table[cls]
    package = str(getattr(getattr(reducer, "func", reducer), "__module__", "")).partition(".")[0]
    return reducer is copyreg.dispatch_table.get(cls) or package not in ("multiprocessing", "torch", "spawnsafe")


def _ask(obj: object, converter: Converter) -> object:
    if converter.speculating and has_user_hooks(type(obj), trusted=ALWAYS_IMPORTED):  # it may change the object
        raise Unsendable("live-only")
    return converter.ask(obj)


def _built_in(cls: type, converter: Converter) -> Conversion | None:
    if _has_foreign_reducer(cls, converter):
        return find_own_hook(cls, converter)
    if cls in _BY_TYPE:
        return _BY_TYPE[cls]
    if cls in converter.dispatch_table:  # multiprocessing's reducer does the work, unless it is a tensor's
        return tensors.for_class(cls) or processes.for_class(cls)
    special = next(filter(None, (family.for_class(cls) for family in _FAMILIES)), None)
    return special or first_of(
        subclasses.conversion_for(cls, converter), instances.for_class(cls) or find_own_hook(cls, converter)
    )
