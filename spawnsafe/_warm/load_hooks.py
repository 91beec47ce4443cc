"""Tells whether the project's pickling hooks may read something, as they load, that `inputs.py` can't record."""

from __future__ import annotations

import functools
import re
import sys
import types

from spawnsafe._base.inspection import definer
from spawnsafe._project.bytecode import methods_called
from spawnsafe._project.origin import is_project
from spawnsafe._project.reachable import ReachableCode

# Python's own functions that look at the disk without opening a file.
_LOOKS_AT_THE_DISK = re.compile(
    r"listdir|scandir|walk|[ir]?glob|iterdir|l?exists|is_?(file|dir)|l?stat|get(size|[amc]time)|readlink"
)


@functools.lru_cache(maxsize=1024)
def may_read_unseen(cls: type, packages: frozenset[str]) -> bool:
    """Return whether loading an instance runs code of the project's that uses a library or lists a folder."""

    def own_methods(names: set[str]) -> list[object]:
        owners = ((name, definer(cls, name)) for name in names)
        return [vars(owner)[name] for name, owner in owners if owner and is_project(str(owner.__module__), packages)]

    reducers = own_methods({"__reduce__", "__reduce_ex__"})
    code, count = ReachableCode(packages), None
    code.add(*reducers, *own_methods({"__setstate__", "__init__"} if reducers else {"__setstate__"}))
    while count != (count := len(code.functions)):
        code.add(*own_methods(code.mentioned))
    called = (name for each in code.functions for owner, name in methods_called(each.__code__) if owner == "self")
    if any(map(_LOOKS_AT_THE_DISK.fullmatch, code.mentioned)) or not all(definer(cls, name) for name in called):
        return True  # a function that an instance holds may be any
    values = (read.namespace.get(read.name) for read in code.reads.values())
    native = {str(each.__module__) for each in values if type(each) is types.BuiltinFunctionType}
    others = (name for name in code.modules | native if name.partition(".")[0] not in sys.stdlib_module_names)
    return not all(is_project(name, packages) for name in others)
