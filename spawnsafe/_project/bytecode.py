"""Reads from bytecode which names and attributes a piece of code uses."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types
from typing import NamedTuple

from spawnsafe._base.inspection import names_in
from spawnsafe._upstream.python_internals import nested_code

_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


@functools.lru_cache(maxsize=4096)
def words_in(module_code: types.CodeType) -> frozenset[str]:
    return frozenset(names_in(module_code))


@functools.lru_cache(maxsize=4096)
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


@functools.lru_cache(maxsize=4096)
def strings_compared_by_identity(code: types.CodeType) -> tuple[str, ...]:
    steps = list(dis.get_instructions(code)) if dis.opmap["IS_OP"] in code.co_code[::2] else []
    pairs = (pair for pair in itertools.pairwise(steps) if (pair[0].opname, pair[1].opname) == ("LOAD_CONST", "IS_OP"))
    own = (constant.argval for constant, _ in pairs if type(constant.argval) is str)
    return (*own, *itertools.chain(*map(strings_compared_by_identity, nested_code(code))))


class AttributeUses(NamedTuple):
    # Each dotted name that code loads or imports, in parts. A relative import's first part starts with dots.
    read: tuple[tuple[str, ...], ...]
    assigned: frozenset[tuple[str, ...]]  # the same for what it assigns. In both, one that is computed starts with ""

    @property
    def written(self) -> set[str]:
        return {chain[-1] for chain in self.assigned}


@functools.lru_cache(maxsize=4096)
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


@functools.lru_cache(maxsize=4096)
def methods_called(code: types.CodeType) -> frozenset[tuple[str, str]]:
    """Return the variable and the attribute of each call like `self.load()`."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    calls = (pair for pair in pairs if pair[1].opname == "LOAD_METHOD" or "NULL|self" in pair[1].argrepr)
    # From Python 3.13 one instruction may load two variables.
    return frozenset((load.argrepr.rpartition(" ")[2], call.argval) for load, call in calls)
