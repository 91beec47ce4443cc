"""Keeps a repeated import from removing, renaming or replacing the parent's files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from spawnsafe._project.origin import is_project_calling
from spawnsafe._project.reimport.repeated_import import RepeatedImport, Replacement, Replacements
from spawnsafe._upstream.python_internals import PATH_ACCESSOR


def _is_kept(repeat: RepeatedImport, path: Any) -> bool:
    # A library's own clean-up, such as that of a lock file, must happen.
    return repeat.is_parents(path) and (is_project_calling() or repeat.predates_import(path))


def _skip(repeat: RepeatedImport, stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("dir_fd") or not _is_kept(repeat, path):
        stock(path, *args, **kwargs)


def _rename(repeat: RepeatedImport, stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    replaces = repeat.is_parents(dst) and os.path.isfile(dst)
    if not _is_kept(repeat, src):
        os.remove(src) if replaces else stock(src, dst, **kwargs)


def _link(repeat: RepeatedImport, stock: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    if not (repeat.is_parents(dst) and is_project_calling()):
        stock(src, dst, *args, **kwargs)


def _remove_folder(repeat: RepeatedImport, stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Keep what the job has written. A library is stopped, since it may go on to write over it in native code."""
    if not kwargs.get("dir_fd") and repeat.is_parents(path):
        if is_project_calling():
            return
        if any(map(repeat.predates_import, Path(os.fsdecode(path)).rglob("*"))):
            raise RuntimeError(f"importing this again would remove {path}; do that under the main guard")
    stock(path, *args, **kwargs)


_OF_PATHS: dict[str, Replacement] = {"rename": _rename, "replace": _rename}
_OF_PATHS |= dict.fromkeys(("mkdir", "unlink", "rmdir"), _skip)

REPLACEMENTS: Replacements = {
    "os": {**_OF_PATHS, "link": _link, "symlink": _link, "remove": _skip, "truncate": _skip},
    "pathlib": {f"{PATH_ACCESSOR}.{name}": each for name, each in _OF_PATHS.items()},
    "shutil": {"rmtree": _remove_folder},
}
