"""Gives the script's constants the parent's values while a child repeats its import.

A time or a random number would differ, and the lines that follow would make another run folder or bake it into a class.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import os
import sys
import types
from pathlib import PurePath
from typing import Any

from spawnsafe._project.bytecode import conditional_names

Constants = tuple[tuple[str, Any], ...]
_LONGEST = 1000
_DESCRIPTORS = range(1 << 16)  # such a number may mean something else in each process


def of(code: types.CodeType, namespace: dict[str, Any]) -> Constants:
    """Return the short texts, paths, times and seeds that only one statement of a module's top assigns."""
    return tuple((name, namespace[name]) for name in _assigned_once(code) if _is_constant(namespace.get(name)))


def run(code: types.CodeType, namespace: dict[str, Any], constants: Constants) -> None:
    """Run a module's code, and replace each constant as soon as its statement has ended."""
    pending, outer = dict(constants), sys.gettrace()

    def before_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        for name in pending.keys() & namespace.keys():
            own, namespace[name] = namespace[name], pending.pop(name)
            if isinstance(own, str | PurePath) and own != namespace[name]:
                with contextlib.suppress(OSError, ValueError):
                    os.rmdir(own)  # as from `mkdtemp`; a repeated import can't remove a folder of the parent's
        frame.f_trace_lines = bool(pending)
        return before_line

    def before_module(frame: types.FrameType, event: str, argument: Any) -> Any:
        sys.settrace(outer)
        return before_line

    sys.settrace(before_module)
    exec(code, namespace)


@functools.lru_cache(maxsize=1)
def _assigned_once(code: types.CodeType) -> list[str]:
    # A name that a function declares global is stored by another instruction.
    stores = collections.Counter(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME")
    return [name for name, count in stores.items() if count == 1 and name not in conditional_names(code)]


def _is_constant(value: Any) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST
    if type(value) is int:
        return value not in _DESCRIPTORS
    return type(value) is float or (issubclass(type(value), PurePath) and "pathlib" in value.__module__)
