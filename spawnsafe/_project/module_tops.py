"""Reads from a module's bytecode what its top reads and imports, and what it assigns in other modules."""

from __future__ import annotations

import dis
import functools
import inspect
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

from spawnsafe._project.bytecode import attribute_uses
from spawnsafe._upstream.python_internals import nested_code

T = TypeVar("T")
_FILLERS = bytes([0, dis.EXTENDED_ARG])  # a cache's opcode is 0
_GLOBAL, _NAME, _IMPORT = (bytes([dis.opmap[name]]) for name in ("LOAD_GLOBAL", "LOAD_NAME", "IMPORT_NAME"))
_GET, _SET = (bytes([dis.opmap[name]]) for name in ("LOAD_ATTR", "STORE_ATTR"))
# The opcodes of `np.random.x = 1`, or of any assignment to an attribute after an import.
_ASSIGNMENT = re.compile(b"(?s)([%s%s]%s*|%s.*)%s" % tuple(map(re.escape, (_GLOBAL, _NAME, _GET, _IMPORT, _SET))))


def _once_per_code(read: Callable[[types.CodeType], T]) -> Callable[[types.CodeType], T]:
    """Cache by identity. Hashing a module's code reads all of it, which each epoch would pay for."""
    cached: Callable[[int], list[Any]] = functools.lru_cache(maxsize=4096)(lambda _: [])

    @functools.wraps(read)
    def wrapper(code: types.CodeType) -> T:
        if not (entry := cached(id(code))):
            entry += read(code), code  # the code keeps its id from being used again
        return entry[0]

    return wrapper


@_once_per_code
def assigned_through_globals(code: types.CodeType) -> frozenset[tuple[str, ...]]:
    """Return the dotted names that are assigned through a global or an import. Code without one is not disassembled."""
    found, pending = set[tuple[str, ...]](), [code]
    while pending:
        if _ASSIGNMENT.search((code := pending.pop()).co_code[::2].translate(None, _FILLERS)):
            found |= attribute_uses(code).assigned
        else:
            pending += nested_code(code)
    return frozenset(found)


@_once_per_code
def top_of(code: types.CodeType) -> tuple[types.CodeType, list[str]]:
    """Return a module's code without the functions that it defines, and the names that its top loads."""
    return _without_functions(code), [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_NAME"]


def _without_functions(code: Any) -> Any:
    if type(code) is not types.CodeType:
        return code
    is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<")
    return None if is_function else code.replace(co_consts=tuple(map(_without_functions, code.co_consts)))


@_once_per_code
def imports_at_top(code: types.CodeType) -> list[str]:
    """Return each dotted name that a module's top imports. A relative one starts with dots."""
    names, module, numbers = [], "", [0]
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            names.append(module := "." * numbers[-1] + step.argval)
        elif step.opname == "IMPORT_FROM":
            names.append(dotted_name(module, step.argval))
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) is int:  # an import's level
            numbers.append(step.argval)
    return names


def dotted_name(module: str, name: str) -> str:
    return module + "." * bool(name and module.strip(".")) + name
