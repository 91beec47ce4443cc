"""What a child does about the globals that are not sent: those that can't travel, and those that it should not need.

None of them may keep a stale value from the child's import, which would give a wrong result without a word.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from spawnsafe._base.import_hooks import ImportHook
from spawnsafe._state import fields
from spawnsafe._state.checksums import digest


def keep_or_replace(place: fields.Place, type_name: str, expected: int | None, is_read: bool, stand_in: Any) -> None:
    """Keep what the import has made if it has the parent's type and, where one is given, the parent's digest."""
    found = fields.get(*place)
    if found is fields.ABSENT and not is_read:
        return
    if type(found).__qualname__ != type_name or expected not in (None, digest(found)):
        fields.put(*place, stand_in)


def keep_or_fill(container: Any, expected: int, contents: Any) -> None:
    """Keep a container as the import has made it if that is like the parent's, or else give it these contents."""
    if digest(container) != expected:
        fields.fill(container, contents)


def set_when_imported(values_by_module: dict[str, dict[str, bytes]]) -> None:
    """Give modules that nothing seems to use their pickled globals and class attributes, should they be imported."""

    def apply(name: str, module: types.ModuleType) -> None:
        for path, data in values_by_module.pop(name).items():
            *owners, key = path.split(".")
            with contextlib.suppress(Exception):
                setattr(functools.reduce(getattr, owners, module), key, pickle.loads(data))

    @contextlib.contextmanager
    def then_apply(name: str, module: types.ModuleType) -> Iterator[None]:
        yield
        apply(name, module)

    for name in values_by_module.keys() & sys.modules.keys():
        apply(name, sys.modules[name])
    sys.meta_path.insert(0, ImportHook(values_by_module, then_apply))
