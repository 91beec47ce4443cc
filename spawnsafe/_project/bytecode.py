"""Reads from bytecode which attributes a function uses."""

from __future__ import annotations

import dis
import functools
import types
from typing import NamedTuple

from spawnsafe._upstream.python_internals import nested_code


class AttributeUses(NamedTuple):
    # Each dotted name that code loads or imports, in parts. A relative import's first part starts with dots.
    read: tuple[tuple[str, ...], ...]
    written: frozenset[str]


@functools.lru_cache(maxsize=4096)
def attribute_uses(code: types.CodeType) -> AttributeUses:
    """Return the attributes that a piece of code, or code nested in it, uses."""
    chains: list[list[str]] = []
    written, chain, module, numbers = set(), None, "", [0]
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and chain:
            chain.append(step.argval)
        elif step.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")):
            chains.append(chain := [step.argval if type(step.argval) is str else step.argval[-1]])
        elif step.opname != "EXTENDED_ARG":
            chain = None
        if step.opname == "IMPORT_NAME":
            chains.append([module := "." * min(abs(numbers[-1]), 9) + step.argval, ""])
        elif step.opname == "IMPORT_FROM":
            chains.append([module, step.argval])
        elif step.opname == "STORE_ATTR":
            written.add(step.argval)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(step.argval) is int:  # an import's level
            numbers.append(step.argval)
    nested = list(map(attribute_uses, nested_code(code)))
    read = [*(tuple(chain) for chain in chains if len(chain) > 1), *(chain for each in nested for chain in each.read)]
    return AttributeUses(tuple(dict.fromkeys(read)), frozenset(written).union(*(each.written for each in nested)))
