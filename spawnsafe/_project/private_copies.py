"""Hands libraries a copy of each file that a repeated import might write again, since native writes can't be diverted.

The parent has run the same code, so a file that it has not changed is one that this code only reads.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

import psutil

from spawnsafe._project.origin import is_project

# These write through Python's `open`, or not at all.
_SEEN_OTHERWISE = frozenset({"spawnsafe", "numpy", *sys.stdlib_module_names})
_LARGEST = 1 << 30
# A reader is left the file itself, since that may be large or refer to its neighbours.
_READER, _READING_MODES = re.compile(r"read|(?<!down)load|from|parse"), ("r", "rb")


class PrivateCopies:
    """A trace function. In each call from the project to a library, it replaces the paths of changed files."""

    def __init__(self, changed_since: float) -> None:
        self._changed_since = changed_since
        self._copies: dict[str, str] = {}  # by the real path of the original

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        package, caller = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_back
        if package in _SEEN_OTHERWISE or caller is None or is_project(frame.f_globals):
            return
        if not is_project(caller.f_globals) or not _is_plain_function(frame) or _READER.search(frame.f_code.co_name):
            return
        arguments = frame.f_locals
        if not any(type(value) is str and value in _READING_MODES for value in arguments.values()):
            for name, value in list(arguments.items()):
                if (replaced := self._in_arguments(value)) is not value:
                    arguments[name] = replaced

    def original_of(self, path: Any) -> Any:
        """Return the path that a copy stands for. Any other is returned as it is."""
        named = os.fspath(path) if isinstance(path, PurePath) else path
        return next((original for original, copy in self._copies.items() if copy == named), path)

    def close(self) -> None:
        """Remove the copies. Raise if the program would go on writing to one."""
        written = set(filter(_was_written, self._copies.values()))
        still_open = written and written.intersection(file.path for file in psutil.Process().open_files())
        for copy in self._copies.values():
            shutil.rmtree(os.path.dirname(copy), ignore_errors=True)
        if still_open:
            raise RuntimeError(f"the import leaves {self.original_of(min(still_open))} open for writing")

    def _in_arguments(self, value: Any) -> Any:
        """Replace a path, or those in `*args` and `**kwargs`."""
        if type(value) not in (tuple, dict) or len(value) > 20:
            return self._replace(value)
        items = dict(value if type(value) is dict else enumerate(value))
        replaced = {key: self._replace(each) for key, each in items.items()}
        if all(replaced[key] is each for key, each in items.items()):
            return value
        return replaced if type(value) is dict else tuple(replaced.values())

    def _replace(self, path: Any) -> Any:
        if not (type(path) is str or issubclass(type(path), PurePath)) or not os.path.isfile(path):
            return path
        status, original = os.stat(path), os.path.realpath(path)
        if status.st_mtime < self._changed_since or not status.st_size or original in self._copies.values():
            return path  # an empty file may be a lock
        if status.st_size > _LARGEST:
            raise RuntimeError(f"the import may write {path} again, which is too large to copy")
        if original not in self._copies:
            copy = os.path.join(os.path.realpath(tempfile.mkdtemp(prefix="spawnsafe-")), os.path.basename(path))
            self._copies[original] = shutil.copy(path, copy)
            os.utime(copy, (0, 0))
        return type(path)(self._copies[original])


def _is_plain_function(frame: FrameType) -> bool:
    """False for a module, a class body or a generator, whose variables are no arguments."""
    return frame.f_code.co_flags & (inspect.CO_OPTIMIZED | inspect.CO_GENERATOR) == inspect.CO_OPTIMIZED


def _was_written(copy: str) -> bool:
    return os.path.isfile(copy) and os.path.getmtime(copy) > 0


@contextlib.contextmanager
def tracing(function: PrivateCopies | None) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)
