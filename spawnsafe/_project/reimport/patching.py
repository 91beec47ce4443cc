"""The block in which a child repeats an import."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator

from spawnsafe._project.modules import when_imported
from spawnsafe._project.reimport import commands, libraries, process, removals, sqlite, writes
from spawnsafe._project.reimport.repeated_import import RepeatedImport

_is_active = False


@contextlib.contextmanager
def repeating(first_import: float) -> Iterator[None]:
    """Run a block that repeats what the parent has run since the time `first_import`."""
    global _is_active
    if _is_active:
        yield
        return
    tables = [libraries.replacements, *(each.REPLACEMENTS for each in (commands, process, removals, sqlite, writes))]

    def replace_in(module: str) -> None:
        for path, replacement in (entry for table in tables for entry in table.get(module, {}).items()):
            *classes, name = path.split(".")
            with contextlib.suppress(AttributeError):  # this release of a library lacks it
                repeat.replace(functools.reduce(getattr, classes, sys.modules[module]), name, replacement)

    _is_active = True
    try:
        with RepeatedImport(first_import) as repeat, process.same_surroundings():
            repeat.callback(when_imported(set().union(*tables), replace_in))
            writes.discard_output(repeat)
            yield
    finally:
        _is_active = False
