"""Keeps an import that a child repeats from undoing what the parent has done since its own, to files or to itself.

Under fork the project's top-level code would not run again at all. Python's own functions are replaced here, and
private_copies.py sees to those of libraries.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import io
import os
import random
import shutil
import subprocess
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import wrapt

from spawnsafe._platform import running_child, signal_handlers, system
from spawnsafe._project.modules import when_imported
from spawnsafe._project.origin import is_project
from spawnsafe._project.private_copies import PrivateCopies, tracing
from spawnsafe._upstream.python_internals import path_accessors


class _Replacement(wrapt.CallableObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """Passes for the stock function in all but its calls, since a module that is imported meanwhile may keep it."""

    def __init__(self, stock: Any, replacement: Callable[..., Any]) -> None:
        super().__init__(stock)
        self._self_replacement = replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _importing_thread != threading.get_ident():
            return self.__wrapped__(*args, **kwargs)
        return self._self_replacement(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and type(self.__wrapped__) is types.FunctionType
        return types.MethodType(self, instance) if is_method else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)


_importing_thread: int | None = None
_copies: PrivateCopies
_at_end = contextlib.ExitStack()
_made_here: set[Path] = set()


@contextlib.contextmanager
def sparing_files(first_import: float) -> Iterator[None]:
    """Discard the block's writes to the parent's files, and skip its removals. A file that stays open then appends.

    `first_import` is a time before the parent ran the same code.
    """
    global _importing_thread, _copies
    if _importing_thread is not None:
        with tracing(_copies):
            yield
        return

    def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        if _importing_thread is not None:
            _at_end.callback(_restore, owner, name, stock := getattr(owner, name))
            setattr(owner, name, _Replacement(stock, replacement))

    _importing_thread, _copies = threading.get_ident(), PrivateCopies(first_import)
    with _at_end, contextlib.closing(_copies), _same_surroundings():
        for place, replacement in _REPLACEMENTS.items():
            replace(*place, replacement)
        when_imported(["sqlite3", "sqlite3.dbapi2"], lambda name: replace(sys.modules[name], "connect", _connect))
        when_imported(["fcntl"], lambda name: replace(sys.modules[name], "flock", _lock))
        try:
            with tracing(_copies):
                yield
        finally:
            _importing_thread = None


@contextlib.contextmanager
def _same_surroundings() -> Iterator[None]:
    """Put back what a child has from its start: the parent's variables, folder and paths, and its own `random`."""
    variables, folder, stream = dict(os.environ), os.getcwd(), random.getstate()
    path, argv = sys.path.copy(), sys.argv.copy()
    try:
        yield
    finally:
        running_child.set_environment(variables)
        os.chdir(folder)
        random.setstate(stream)
        sys.path[:], sys.argv[:] = path, argv


def _restore(owner: Any, name: str, stock: Any) -> None:
    if type(getattr(owner, name)) is _Replacement:  # or the project has put its own there
        setattr(owner, name, stock)


def _import(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Spare a library's import the tracing, which would slow it. A module of the project turns it on again."""
    if sys.gettrace() is None:
        return stock(*args, **kwargs)
    with tracing(None):
        return stock(*args, **kwargs)


def _is_parents(path: Any) -> bool:
    """Return whether a path exists and this process has not made it. If it doesn't exist, it is about to be made."""
    if not isinstance(path, str | os.PathLike):
        return False
    path = Path(path).absolute()
    if not os.path.lexists(path):
        _made_here.add(path)
    return _made_here.isdisjoint([path, *path.parents])


def _open(stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    path = _copies.original_of(file)  # the file keeps a copy's name, which a library may pass on to native code
    only_writes = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
    if not (only_writes and "opener" not in kwargs and _is_parents(path) and os.path.isfile(path)):
        return stock(file, mode, *args, **kwargs)
    with system.anonymous_file() as scratch:
        opened = stock(file, mode, *args, **kwargs, opener=lambda *_: os.dup(scratch.fileno()))
    _at_end.callback(_append_from_now_on, opened, Path(path).absolute())
    return opened


def _append_from_now_on(file: IO[Any], path: Path) -> None:
    if not file.closed:
        file.flush()
        with open(path, "ab+" if file.readable() else "ab") as real:
            os.dup2(real.fileno(), file.fileno(), inheritable=False)


def _open_descriptor(stock: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if flags & os.O_CREAT:
        _is_parents(path)
    return stock(path, flags, *args, **kwargs)


def _skip_for_parents(stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    # A library's own clean-up, such as that of a lock file, must happen.
    if kwargs.get("dir_fd") or not (_is_parents(path) and _project_is_calling()):
        stock(path, *args, **kwargs)


def _connect(stock: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    """Connect to a database that ignores this import's changes. The connection may be kept, and then works as usual."""
    is_parents = "memory" not in str(database) if kwargs.get("uri") else _is_parents(database)
    sqlite3, connection = sys.modules["sqlite3"], stock(database, *args, **kwargs)
    ignored = sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE

    def authorize(action: int, table: str | None, column: Any, schema: str | None, trigger: Any) -> int:
        if schema != "main" or action not in (*ignored, sqlite3.SQLITE_DELETE):
            return sqlite3.SQLITE_OK
        # SQLite deletes rows even if it is told to ignore that.
        return sqlite3.SQLITE_IGNORE if action in ignored or table == "sqlite_master" else sqlite3.SQLITE_DENY

    def allow_all() -> None:
        with contextlib.suppress(sqlite3.ProgrammingError):  # it has been closed
            connection.set_authorizer(lambda *_: sqlite3.SQLITE_OK)  # which also forgets the prepared statements

    if is_parents:
        connection.set_authorizer(authorize)
        _at_end.callback(allow_all)
    return connection


def _rename(stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    if _is_parents(src) or not (_is_parents(dst) and os.path.isfile(dst) and _project_is_calling()):
        _skip_for_parents(stock, src, dst, **kwargs)
    else:
        os.remove(src)


def _link(stock: Any, *args: Any, **kwargs: Any) -> None:
    path = args[1] if len(args) > 1 else kwargs.get("dst")
    if not (_is_parents(path) and _project_is_calling()):
        stock(*args, **kwargs)


def _skip_command(stock: Any, command: Any) -> int:
    """Skip a command whose only use can be its effect."""
    return 0 if _project_is_calling() else stock(command)


def _start_process(stock: Any, popen: Any, args: Any, *more: Any, **kwargs: Any) -> None:
    """Start a command whose output is read. In place of any other, start one that does nothing."""
    if _project_is_calling() and not more and kwargs.get("stdout") != subprocess.PIPE:
        args, kwargs = [sys.executable, "-S", "-c", ""], {**kwargs, "shell": False, "executable": None}
    stock(popen, args, *more, **kwargs)


def _register_exit_handler(stock: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leave the project's handlers to the parent, whose files they may remove, unless one names a file made here."""
    paths = [Path(each).absolute() for each in args if isinstance(each, str | os.PathLike)]
    is_direct = is_project(sys._getframe(2).f_globals)  # `weakref.finalize` registers its own on first use
    return function if is_direct and _made_here.isdisjoint(paths) else stock(function, *args, **kwargs)


def _set_signal_handler(stock: Any, signalnum: int, handler: Any) -> Any:
    """Leave the project's handlers to the parent's state, which has those that are still set."""
    is_projects = is_project(getattr(handler, "__globals__", {}))
    return signal_handlers.of(signalnum) if is_projects else stock(signalnum, handler)


def _lock(stock: Any, *args: Any) -> None:
    """Lock a file only for a library's import. The parent may still hold what the project's code has locked."""
    if sys.gettrace() is not _copies:
        stock(*args)


def _start_thread(stock: Any, thread: threading.Thread) -> None:
    """Keep the child from waiting at its exit for a thread that only `main()` would have stopped."""
    thread.daemon |= _project_is_calling()
    stock(thread)


def _project_is_calling() -> bool:
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
    between = {"spawnsafe", *sys.stdlib_module_names}
    return is_project(next(each for each in callers if str(each.get("__name__")).partition(".")[0] not in between))


_OF_PATHS = {"rename": _rename, "replace": _rename, **dict.fromkeys(("mkdir", "unlink", "rmdir"), _skip_for_parents)}
_REPLACEMENTS: dict[tuple[Any, str], Any] = {
    **{(owner, "open"): _open for owner in (builtins, io, *path_accessors())},
    **{(owner, name): each for owner in (os, *path_accessors()) for name, each in _OF_PATHS.items()},
    (atexit, "register"): _register_exit_handler,
    (builtins, "__import__"): _import,
    (os, "open"): _open_descriptor,
    (os, "remove"): _skip_for_parents,
    (os, "link"): _link,
    (os, "symlink"): _link,
    (os, "system"): _skip_command,
    (shutil, "rmtree"): _skip_for_parents,
    signal_handlers.SETTER: _set_signal_handler,
    (subprocess.Popen, "__init__"): _start_process,
    (threading.Thread, "start"): _start_thread,
}
