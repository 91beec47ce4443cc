"""Keeps an import that a child repeats from overwriting or removing files that the parent has made since its own.

Under fork the project's top-level code would not run again at all. Only the functions listed here are seen.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import wrapt

from spawnsafe._platform import system
from spawnsafe._project.modules import when_imported
from spawnsafe._project.origin import is_project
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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)


_importing_thread: int | None = None
_made_here: set[Path] = set()
_not_removed: set[Path] = set()
_diverted: list[tuple[IO[Any], Path]] = []


@contextlib.contextmanager
def sparing_files() -> Iterator[None]:
    """Discard the block's writes to the parent's files, and skip its removals. A file that stays open then appends."""
    global _importing_thread
    if _importing_thread is not None:
        yield
        return
    _importing_thread = threading.get_ident()
    stock: dict[tuple[Any, str], Any] = {}

    def replace(place: tuple[Any, str], replacement: Callable[..., Any]) -> None:
        if _importing_thread is not None:
            stock[place] = getattr(*place)
            setattr(*place, _Replacement(stock[place], replacement))

    for place, replacement in _REPLACEMENTS.items():
        replace(place, replacement)
    when_imported(["torch"], lambda name: replace((sys.modules[name], "save"), _skip_for_second))
    when_imported(["sqlite3"], lambda name: replace((sys.modules[name], "connect"), _connect))
    try:
        yield
    finally:
        _importing_thread = None
        for place, function in stock.items():
            if type(getattr(*place)) is _Replacement:  # or the project has put its own there
                setattr(*place, function)
        while _diverted:
            _append_from_now_on(*_diverted.pop())


def _is_parents(path: Any) -> bool:
    """Return whether a path exists and this process has not made it. If it doesn't exist, it is about to be made."""
    if not isinstance(path, str | os.PathLike):
        return False
    path = Path(path).absolute()
    if not os.path.lexists(path):
        _made_here.add(path)
    return _made_here.isdisjoint([path, *path.parents])


def _open(stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    only_writes = "w" in mode or "x" in mode or ("a" in mode and "+" not in mode)
    if not (only_writes and "opener" not in kwargs and _is_parents(file) and os.path.isfile(file)):
        return stock(file, mode, *args, **kwargs)
    with system.anonymous_file() as scratch:
        opened = stock(file, mode, *args, **kwargs, opener=lambda *_: os.dup(scratch.fileno()))
    _diverted.append((opened, Path(file).absolute()))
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


def _remove(stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    if not kwargs.get("dir_fd") and _is_parents(path):
        _not_removed.add(Path(path).absolute())
    _skip_for_parents(stock, path, *args, **kwargs)


def _connect(stock: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_parents(database) and any(map(Path(database).absolute().is_relative_to, _not_removed)):
        raise RuntimeError(f"importing the script again would rebuild {database}; move that under the main guard")
    return stock(database, *args, **kwargs)


def _rename(stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    if _is_parents(src) or not (_is_parents(dst) and os.path.isfile(dst) and _project_is_calling()):
        _skip_for_parents(stock, src, dst, **kwargs)
    else:
        os.remove(src)


def _skip_for_second(stock: Any, *args: Any, **kwargs: Any) -> None:
    path = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("dst"))
    if not (_is_parents(path) and _project_is_calling()):
        stock(*args, **kwargs)


def _skip_command(stock: Any, command: Any) -> int:
    """Skip a command whose only use can be its effect."""
    return 0 if _project_is_calling() else stock(command)


def _project_is_calling() -> bool:
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
    between = {"spawnsafe", *sys.stdlib_module_names}
    return is_project(next(each for each in callers if str(each.get("__name__")).partition(".")[0] not in between))


_OF_PATHS = {"mkdir": _skip_for_parents, "rename": _rename, "replace": _rename, "unlink": _remove, "rmdir": _remove}
_REPLACEMENTS: dict[tuple[Any, str], Any] = {
    **{(owner, "open"): _open for owner in (builtins, io, *path_accessors())},
    **{(owner, name): each for owner in (os, *path_accessors()) for name, each in _OF_PATHS.items()},
    (os, "open"): _open_descriptor,
    (os, "remove"): _remove,
    (os, "link"): _skip_for_second,
    (os, "symlink"): _skip_for_second,
    (os, "system"): _skip_command,
    (shutil, "rmtree"): _remove,
}
