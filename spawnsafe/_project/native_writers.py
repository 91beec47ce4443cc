"""Libraries' functions that write a file in native code. In a repeated import, they get a temporary file instead."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

_WRITING_MODE = re.compile(r"[wxa][-+b]*|r\+|rw")
_LARGEST_COPY = 1 << 30


class Writer(NamedTuple):
    module: str
    name: str  # of a function, or of a class and its method
    takes_mode: bool = False  # if so, it reads unless an argument such as "w" says otherwise


# An integration adds its library's, and a child gets its parent's list.
known = [Writer("torch", "save"), Writer("torch.jit", "save"), Writer("torch.jit", "RecursiveScriptModule.save")]


def register(module: str, name: str, takes_mode: bool = False) -> None:
    known[:] = dict.fromkeys([*known, Writer(module, name, takes_mode)])


class TemporaryFiles(contextlib.ExitStack):
    """Stands in for the paths that `is_parents`, until the exit. That raises if the program would go on writing."""

    def __init__(self, is_parents: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_parents = is_parents

    def call(self, writer: Writer, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        modes = [each for each in (*args, *kwargs.values()) if type(each) is str and _WRITING_MODE.fullmatch(each)]
        if modes or not writer.takes_mode:
            updates = writer.takes_mode and modes[0][0] in "ar"
            args = tuple(self._replace(each, updates) for each in args)
            kwargs = {name: self._replace(each, updates) for name, each in kwargs.items()}
        return stock(*args, **kwargs)

    def _replace(self, path: Any, is_updated: bool) -> Any:
        if not (isinstance(path, str | os.PathLike) and os.path.isfile(path) and self._is_parents(path)):
            return path
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="spawnsafe-", ignore_cleanup_errors=True))
        self.callback(_refuse_if_open, temporary := os.path.join(folder, os.path.basename(path)), path)
        if is_updated:
            if os.path.getsize(path) > _LARGEST_COPY:
                raise RuntimeError(f"importing this again would change {path}; do that under the main guard")
            shutil.copyfile(path, temporary)
        return temporary


def _refuse_if_open(temporary: str, path: Any) -> None:
    if any(file.path == os.path.realpath(temporary) for file in psutil.Process().open_files()):
        raise RuntimeError(f"importing this again would leave {path} open for writing; do that under the main guard")
