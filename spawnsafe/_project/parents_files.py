"""Takes the place of the functions that change files, while a child repeats an import of the parent's."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from spawnsafe._platform import system
from spawnsafe._project import native_writers
from spawnsafe._project.origin import is_project, is_project_calling
from spawnsafe._upstream.python_internals import PATH_ACCESSOR

# What this process's repeated imports have made, and so may change.
made_here: set[Path] = set()


class ParentsFiles(contextlib.ExitStack):
    """Each method takes the stock function, and then its arguments. What stays open works as usual after the exit."""

    def __init__(self, first_import: float) -> None:
        super().__init__()
        self._first_import, self._began, self._thread = first_import, time.time(), threading.get_ident()

    def replacements(self) -> dict[str, dict[str, Any]]:
        """Return them by module and name."""
        opening, connecting = {"open": self._open}, {"connect": self._connect}
        of_paths = {"rename": _rename, "replace": _rename, **dict.fromkeys(("mkdir", "unlink", "rmdir"), _skip)}
        links = {"link": _link, "symlink": _link}
        found: dict[str, dict[str, Any]] = {
            "builtins": opening,
            "io": opening,
            "os": {**of_paths, **links, "open": _open_descriptor, "remove": _skip, "system": _skip_command},
            "pathlib": {f"{PATH_ACCESSOR}.{name}": each for name, each in (opening | of_paths).items()},
            "shutil": {"rmtree": self._remove_folder},
            "subprocess": {"Popen.__init__": self._start_process},
            "fcntl": {"flock": _lock, "lockf": _lock},
            "sqlite3": connecting,
            "sqlite3.dbapi2": connecting,
        }
        temporary = self.enter_context(native_writers.TemporaryFiles(self._is_changed))
        for writer in native_writers.known:
            found.setdefault(writer.module, {})[writer.name] = functools.partial(temporary.call, writer)
        return found

    def _is_changed(self, path: Any) -> bool:
        """Return whether the job has changed a file. The parent has run the same code, so that changes no other."""
        return os.path.exists(path) and _is_parents(path) and os.path.getmtime(path) >= self._first_import

    def _open(self, stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        only_writes = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
        if not (only_writes and "opener" not in kwargs and _is_parents(file) and os.path.isfile(file)):
            return stock(file, mode, *args, **kwargs)
        with system.anonymous_file() as scratch:
            opened = stock(file, mode, *args, **kwargs, opener=lambda *_: os.dup(scratch.fileno()))
        self.callback(_append_from_now_on, opened, Path(file).absolute())
        return opened

    def _remove_folder(self, stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Keep what the job has written. A library is stopped, since it would go on to write over the files."""
        if threading.get_ident() == self._thread and is_project_calling():
            return _skip(stock, path, *args, **kwargs)
        for file in Path(path).rglob("*") if not kwargs.get("dir_fd") and _is_parents(path) else ():
            if file.is_file() and self._first_import <= file.stat().st_mtime < self._began:
                raise RuntimeError(f"importing this again would remove {path}; do that under the main guard")
        return stock(path, *args, **kwargs)

    def _start_process(self, stock: Any, popen: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        """Start an idle command in place of one that names a changed file, unless the import needs what it does."""
        words = (
            re.split(r"[\s;&|<>='\"]+", args)
            if isinstance(args, str)
            else args
            if isinstance(args, list | tuple)
            else []
        )
        paths = [
            Path(kwargs.get("cwd") or "", word).absolute() for word in words if isinstance(word, str | Path) and word
        ]
        has_pipe = more or subprocess.PIPE in map(kwargs.get, ("stdin", "stdout", "stderr"))
        is_needed = has_pipe or not all(made_here.isdisjoint([path, *path.parents]) for path in paths)
        if not is_needed and any(map(self._is_changed, paths)) and is_project_calling():
            args, kwargs = [sys.executable, "-S", "-c", ""], {**kwargs, "shell": False, "executable": None}
        stock(popen, args, *more, **kwargs)

    def _connect(self, stock: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        """Connect to an SQLite database, which ignores changes if it is the parent's."""
        is_parents = "memory" not in str(database) if kwargs.get("uri") else database and _is_parents(database)
        connection = stock(database, *args, **kwargs)
        if is_parents:
            self.enter_context(_ignoring_changes(connection))
        return connection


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
    is_parents = flags & (os.O_CREAT | os.O_TRUNC) and _is_parents(path)
    if is_parents and flags & os.O_TRUNC and os.path.isfile(path) and is_project_calling():
        with system.anonymous_file() as scratch:
            return os.dup(scratch.fileno())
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


def _skip_command(stock: Any, command: Any) -> int:
    """Skip a command whose only use can be its effect."""
    return 0 if is_project_calling() else stock(command)


def _lock(stock: Any, *args: Any) -> None:
    """Lock a file only for a library's import. The parent may still hold what the project's top has locked."""
    tops = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
    if not is_project(next(tops, {})):
        stock(*args)


@contextlib.contextmanager
def _ignoring_changes(connection: Any) -> Iterator[None]:
    """An authorizer can make SQLite ignore any change but the deletion of rows, for which it takes triggers."""
    import sqlite3

    def authorize(action: int, table: str | None, column: Any, schema: str | None, trigger: Any) -> int:
        drops = action == sqlite3.SQLITE_DELETE and table == "sqlite_master"
        changes = drops or action in (sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE)
        return sqlite3.SQLITE_IGNORE if changes and schema == "main" else sqlite3.SQLITE_OK

    triggers = []
    with contextlib.suppress(sqlite3.DatabaseError):  # the program will meet that error itself
        listing = "select name from sqlite_master where sql like 'create table%' and name not like 'sqlite_%'"
        for number, (table,) in enumerate(connection.execute(listing).fetchall()):
            name, quoted = f"spawnsafe_{number}", table.replace('"', '""')
            connection.execute(
                f'create temp trigger {name} before delete on "{quoted}" begin select raise(ignore); end'
            )
            triggers.append(name)
    connection.set_authorizer(authorize)
    try:
        yield
    finally:
        with contextlib.suppress(sqlite3.ProgrammingError):  # it has been closed
            connection.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # which also forgets the prepared statements
            connection.commit()
            for name in triggers:
                connection.execute(f"drop trigger temp.{name}")
