"""Takes the place of Python's functions that change files, while a child repeats an import of the parent's."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
import sys
from pathlib import Path
from typing import IO, Any

from spawnsafe._platform import system
from spawnsafe._project.origin import is_project_calling
from spawnsafe._project.private_copies import PrivateCopies
from spawnsafe._upstream.python_internals import path_accessors

# What this process's repeated imports have made, and so may change.
made_here: set[Path] = set()


class ParentsFiles(contextlib.ExitStack):
    """Each method takes the stock function, and then its arguments. What stays open works as usual after the exit."""

    def __init__(self, copies: PrivateCopies) -> None:
        super().__init__()
        self._copies = copies

    def replacements(self) -> dict[tuple[Any, str], Any]:
        of_paths = {"rename": _rename, "replace": _rename, **dict.fromkeys(("mkdir", "unlink", "rmdir"), _skip)}
        return {
            **{(owner, "open"): self._open for owner in (builtins, io, *path_accessors())},
            **{(owner, name): each for owner in (os, *path_accessors()) for name, each in of_paths.items()},
            (os, "open"): _open_descriptor,
            (os, "remove"): _skip,
            (os, "link"): _link,
            (os, "symlink"): _link,
            (shutil, "rmtree"): _skip,
        }

    def replacements_by_module(self) -> dict[str, dict[str, Any]]:
        """Return those for modules that may not be imported yet, or may not exist."""
        connect, locks = {"connect": self._connect}, {"flock": self._lock, "lockf": self._lock}
        return {"sqlite3": connect, "sqlite3.dbapi2": connect, "fcntl": locks}

    def _connect(self, stock: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        """Connect to an SQLite database, which ignores changes if it is the parent's."""
        is_parents = "memory" not in str(database) if kwargs.get("uri") else database and _is_parents(database)
        connection = stock(database, *args, **kwargs)
        if is_parents:
            connection.set_authorizer(_ignore_changes)
            self.callback(_allow_changes, connection)
        return connection

    def _lock(self, stock: Any, *args: Any) -> None:
        """Lock a file only for a library's import. The parent may still hold what the project's code has locked."""
        if sys.gettrace() is not self._copies:
            stock(*args)

    def _open(self, stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = self._copies.original_of(file)  # the file keeps a copy's name, which may be passed on to native code
        only_writes = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
        if not (only_writes and "opener" not in kwargs and _is_parents(path) and os.path.isfile(path)):
            return stock(file, mode, *args, **kwargs)
        with system.anonymous_file() as scratch:
            opened = stock(file, mode, *args, **kwargs, opener=lambda *_: os.dup(scratch.fileno()))
        self.callback(_append_from_now_on, opened, Path(path).absolute())
        return opened


def _is_parents(path: Any) -> bool:
    """Return whether a path exists and this process has not made it. If it doesn't exist, it is about to be made."""
    if not isinstance(path, str | os.PathLike):
        return False
    path = Path(os.fsdecode(path)).absolute()
    if not os.path.lexists(path):
        made_here.add(path)
    return made_here.isdisjoint([path, *path.parents])


def _append_from_now_on(file: IO[Any], path: Path) -> None:
    if not file.closed:
        file.flush()
        with open(path, "ab+" if file.readable() else "ab") as real:
            os.dup2(real.fileno(), file.fileno(), inheritable=False)


def _open_descriptor(stock: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if flags & os.O_CREAT:
        _is_parents(path)
    return stock(path, flags, *args, **kwargs)


def _skip(stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    # A library's own clean-up, such as that of a lock file, must happen.
    if kwargs.get("dir_fd") or not (_is_parents(path) and is_project_calling()):
        stock(path, *args, **kwargs)


def _rename(stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    if _is_parents(src) or not (_is_parents(dst) and os.path.isfile(dst) and is_project_calling()):
        _skip(stock, src, dst, **kwargs)
    else:
        os.remove(src)


def _link(stock: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    if not (_is_parents(dst) and is_project_calling()):
        stock(src, dst, *args, **kwargs)


def _ignore_changes(action: int, table: str | None, column: Any, schema: str | None, trigger: Any) -> int:
    import sqlite3

    if schema != "main" or action not in (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE):
        return sqlite3.SQLITE_OK
    deletes_rows = action == sqlite3.SQLITE_DELETE and table != "sqlite_master"  # which SQLite can't be told to ignore
    return sqlite3.SQLITE_DENY if deletes_rows else sqlite3.SQLITE_IGNORE


def _allow_changes(connection: Any) -> None:
    import sqlite3

    with contextlib.suppress(sqlite3.ProgrammingError):  # it has been closed
        connection.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # which also forgets the prepared statements
