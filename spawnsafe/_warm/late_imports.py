"""Teaches the warm server what ranks import as they run, such as `torch._dynamo` for their first optimizer.

Only further modules of a library that the server has are learned. A program that imports a whole library inside `fn`
usually means it to be imported there.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
from collections.abc import Container
from typing import Any

from spawnsafe._platform import system
from spawnsafe._warm import idle, preload
from spawnsafe._warm.importer import Importer


class LateImports:
    """A file that ranks append to and the server reads. In a rank, this is also a finder that finds nothing."""

    def __init__(self) -> None:
        self._file, self._read = system.anonymous_file(), 0
        system.set_append_mode(self._file.fileno(), "")
        self._packages: Container[str] = ()

    def report_from_now_on(self, packages: Container[str]) -> None:
        self._packages = packages
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if preload.package_of(name) in self._packages:
            own_variables = dict(os.environ.items() - idle.given_variables.items())
            with contextlib.suppress(OSError, ValueError):
                os.write(self._file.fileno(), json.dumps([name, own_variables]).encode() + b"\n")

    def catch_up(self, importer: Importer) -> None:
        """Make the imports that ranks have reported since the last call."""
        unread = os.fstat(self._file.fileno()).st_size - self._read
        for line in os.pread(self._file.fileno(), unread, self._read).split(b"\n")[:-1]:
            self._read += len(line) + 1
            importer.learn(*json.loads(line))
            gc.freeze()

    def close(self) -> None:
        self._file.close()
