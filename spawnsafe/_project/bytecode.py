"""Reads from bytecode which names and attributes a piece of code uses."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from spawnsafe._base.inspection import names_in
from spawnsafe._upstream.python_internals import nested_code

_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_FILLERS = bytes([0, dis.EXTENDED_ARG])  # a cache's opcode is 0
_OPCODES = {name.encode(): re.escape(bytes([number])) for name, number in dis.opmap.items()}
_ASSIGNMENT = re.compile(
    b"(?s)([%(LOAD_GLOBAL)s%(LOAD_NAME)s]%(LOAD_ATTR)s*|%(IMPORT_NAME)s.*)%(STORE_ATTR)s" % _OPCODES
)
_EFFECT = re.compile(r"CALL(?!_INTRINSIC)\w* POP_TOP|STORE_ATTR|(?<!__annotations__ LOAD_CONST )STORE_SUBSCR")
T = TypeVar("T")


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
def words_in(module_code: types.CodeType) -> frozenset[str]:
    return frozenset(names_in(module_code))


@_once_per_code
def conditional_names(code: types.CodeType) -> frozenset[str]:
    """Return the names that a module's or a class's body binds in a branch, which another run may not take."""
    names, end = set(), 0
    for step in dis.get_instructions(code) if _JUMPS.intersection(code.co_code[::2]) else ():
        if step.opcode in _JUMPS:
            end = max(end, step.argval)
        elif step.opname in ("STORE_NAME", "STORE_GLOBAL") and step.offset < end:
            names.add(step.argval)
    class_bodies = (each for each in nested_code(code) if not each.co_flags & inspect.CO_OPTIMIZED)
    return frozenset(names).union(*map(conditional_names, class_bodies))


@_once_per_code
def strings_compared_by_identity(code: types.CodeType) -> tuple[str, ...]:
    steps = list(dis.get_instructions(code)) if dis.opmap["IS_OP"] in code.co_code[::2] else []
    pairs = (pair for pair in itertools.pairwise(steps) if (pair[0].opname, pair[1].opname) == ("LOAD_CONST", "IS_OP"))
    own = (constant.argval for constant, _ in pairs if type(constant.argval) is str)
    return (*own, *itertools.chain(*map(strings_compared_by_identity, nested_code(code))))


@_once_per_code
def assigned_through_globals(code: types.CodeType) -> frozenset[tuple[str, ...]]:
    """Return a part of `attribute_uses(code).assigned` that has each chain which begins with a module. It is quick."""
    found, pending = set[tuple[str, ...]](), [code]
    while pending:
        if _ASSIGNMENT.search((code := pending.pop()).co_code[::2].translate(None, _FILLERS)):
            found |= attribute_uses(code).assigned
        else:
            pending += nested_code(code)
    return frozenset(found)


@_once_per_code
def top_of(module_code: types.CodeType) -> tuple[types.CodeType, list[str]]:
    """Return a module's code without the functions that it defines, and the names that its top loads."""
    loaded = [step.argval for step in dis.get_instructions(module_code) if step.opname == "LOAD_NAME"]
    return _without_functions(module_code), loaded


def _without_functions(code: Any) -> Any:
    if type(code) is not types.CodeType:
        return code
    is_function = code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<")
    return None if is_function else code.replace(co_consts=tuple(map(_without_functions, code.co_consts)))


def imports_at_top(module_code: types.CodeType) -> list[str]:
    """Return each dotted name that a module's top imports. A relative one starts with dots."""
    chains = attribute_uses(top_of(module_code)[0]).read
    modules = {chain[0] for chain in chains if chain[1:] == ("",)}
    return [dotted_name(*chain) for chain in chains if len(chain) == 2 and chain[0] in modules]


def dotted_name(module: str, name: str) -> str:
    return module + "." * bool(name and module.strip(".")) + name


@_once_per_code
def has_effects(module_code: types.CodeType) -> bool:
    """Return whether a module's top, up to its guard, makes a call for its effect or changes an object."""
    steps = itertools.takewhile(lambda step: step.argval != "__main__", dis.get_instructions(module_code))
    text = " ".join(step.argval if step.argval == "__annotations__" else step.opname for step in steps)
    return bool(_EFFECT.search(text))


def drops_result(frame: types.FrameType) -> bool:
    """Return whether the call that a frame is making is a statement of its own."""
    return next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti).opname == "POP_TOP"


def handles_errors(frame: types.FrameType) -> bool:
    """Return whether a frame is inside a `try` or `with` block."""
    code = dis.Bytecode(frame.f_code)
    blocks = [(entry.start, entry.end) for entry in getattr(code, "exception_entries", ())]
    blocks += [(step.offset, step.argval) for step in code if step.opname in ("SETUP_FINALLY", "SETUP_WITH")]  # in 3.10
    return any(start <= frame.f_lasti < end for start, end in blocks)


class AttributeUses(NamedTuple):
    # Each dotted name that code loads or imports, in parts. A relative import's first part starts with dots.
    read: tuple[tuple[str, ...], ...]
    assigned: frozenset[tuple[str, ...]]  # the same for what it assigns. In both, one that is computed starts with ""

    @property
    def written(self) -> set[str]:
        return {chain[-1] for chain in self.assigned}


@_once_per_code
def attribute_uses(code: types.CodeType) -> AttributeUses:
    """Return the attributes that a piece of code, or code nested in it, uses."""
    chains: list[list[str]] = []
    chain: list[str] | None = None
    written, module, numbers = set(), "", [0]
    for step in dis.get_instructions(code):
        if step.opname == "STORE_ATTR":
            written.add((*(chain or [""]), step.argval))
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if chain is None:
                chains.append(chain := [""])
            chain.append(step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")):
            chains.append(chain := [step.argval if type(step.argval) is str else step.argval[-1]])
        elif step.opname != "EXTENDED_ARG":
            chain = None
        if step.opname == "IMPORT_NAME":
            chains.append([module := "." * min(abs(numbers[-1]), 9) + step.argval, ""])
        elif step.opname == "IMPORT_FROM":
            chains.append([module, step.argval])
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) is int:  # an import's level
            numbers.append(step.argval)
    nested = list(map(attribute_uses, nested_code(code)))
    read = [*(tuple(chain) for chain in chains if len(chain) > 1), *(chain for each in nested for chain in each.read)]
    return AttributeUses(tuple(dict.fromkeys(read)), frozenset(written).union(*(each.assigned for each in nested)))
