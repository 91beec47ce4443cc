"""The narrow search that chooses the start: which code is a child likely to run?

A method that is wrongly left out raises NameError, as under torch. One that is wrongly counted would silently give
fork's start to a program that works under torch. So this search leaves out what is in doubt.
"""

from __future__ import annotations

import dis
import sys
import types
from collections.abc import Iterable
from typing import Any

from spawnsafe._base.inspection import names_in, namespace_of
from spawnsafe._project.bytecode import attribute_uses
from spawnsafe._project.reachable import ReachableCode
from spawnsafe._upstream.python_internals import global_uses, nested_code


class LikelyCode(ReachableCode):
    """A method counts once code takes it from an object, or gives `getattr` its name or one end of it."""

    # Overriding one of these says little, since it is the program that usually calls it.
    _only_if_named = ("to", "cpu", "cuda", "state_dict", "load_state_dict", "extra_repr", "__repr__", "__str__")

    def __init__(self, code: Iterable[tuple[Any, bool]], packages: frozenset[str] = frozenset()) -> None:
        super().__init__(packages)
        self.add_sent_code(code)
        count = None
        while count != (count := len(self.functions)):
            self.add_methods_named_by_libraries()
            self.add(*self._release(self._looked_up()))

    def _names_in(self, code: types.CodeType, namespace: dict[str, Any]) -> set[str]:
        chains, names = attribute_uses(code).read, set[str]()
        for first, *attributes in chains:
            module = first in global_uses(code).read and namespace_of(namespace.get(first))
            if (first, "") not in chains and (not module or self._is_project(module)):  # unlike `torch.save`
                names.update(attributes)
        return names

    def _callbacks_in(self, code: types.CodeType, library: str) -> set[str]:
        """Any library has a `save` or a `close`, so one word counts only in a class that derives from the library's."""
        package = library.partition(".")[0]
        derived = [cls for cls in self.classes if any(base.__module__.split(".")[0] == package for base in cls.__mro__)]
        names = self._names_in(code, namespace_of(sys.modules[library])) - set(self._only_if_named)
        return {name for name in names if "_" in name.strip("_") or any(name in vars(cls) for cls in derived)}

    def _looked_up(self) -> set[str]:
        """Return the waiting methods that `getattr` may find. A computed name may be made from any of the strings."""
        found = [name for function in self.functions for name in _names_looked_up(function.__code__)]
        words = set(filter(None, found))
        for function in self.functions if None in found else ():
            words |= names_in(function.__code__) - set(function.__code__.co_names)
        starts = tuple(word for word in words if word.endswith("_") and word.strip("_"))
        ends = tuple(word for word in words if word.startswith("_") and word.strip("_"))
        return {
            name for name in self._waiting_methods if name in words or name.startswith(starts) or name.endswith(ends)
        }


def _names_looked_up(code: types.CodeType) -> list[str | None]:
    """Return the string that each `getattr`'s name begins with, or None where a variable gives it."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("LOAD_ATTR", "PUSH_NULL")]
    names = [name for first, name in zip(steps, steps[2:], strict=False) if first.argval == "getattr"]
    found = [name.argval if name.opname == "LOAD_CONST" and type(name.argval) is str else None for name in names]
    return found + [name for nested in nested_code(code) for name in _names_looked_up(nested)]
