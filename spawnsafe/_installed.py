"""Tells installed code from the project's own, by where its file lies."""

from __future__ import annotations

import functools
import os
import site
import sys


def is_installed(file: str) -> bool:
    """Return whether a file is Python's or an installed package's. That of an editable install is not."""
    return "site-packages" in file or "dist-packages" in file or file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = {*site.getsitepackages(), os.path.dirname(os.__file__), os.path.dirname(functools.__file__)}
    folders.add(os.path.join(sys.base_exec_prefix, "DLLs"))  # Python's extension modules on Windows
    return tuple(os.path.join(folder, "") for folder in folders - {sys.prefix})  # Windows lists the prefix
