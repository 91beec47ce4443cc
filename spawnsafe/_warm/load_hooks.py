"""Tells whether the project's pickling hooks may read something, as they load, that `inputs.py` can't record."""

from __future__ import annotations

import functools
import sys
import types

from spawnsafe._base.inspection import definer
from spawnsafe._project.origin import is_project
from spawnsafe._project.reachable import ReachableCode

# Python's own functions that look at the disk without opening a file.
_LOOK_AT_THE_DISK = frozenset(
    {
        "listdir",
        "scandir",
        "walk",
        "glob",
        "iglob",
        "rglob",
        "iterdir",
        "exists",
        "isfile",
        "is_file",
        "stat",
        "getsize",
    }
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
    values = (read.namespace.get(read.name) for read in code.reads.values())
    native = {str(each.__module__) for each in values if type(each) is types.BuiltinFunctionType}
    others = (name for name in code.modules | native if name.partition(".")[0] not in sys.stdlib_module_names)
    return not (_LOOK_AT_THE_DISK.isdisjoint(code.mentioned) and all(is_project(name, packages) for name in others))
