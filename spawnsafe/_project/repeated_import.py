"""Keeps an import that a child repeats from undoing what the parent has done since its own, to files or to itself.

Under fork the project's top-level code would not run again at all. parents_files.py sees to the files.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import shutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import wrapt

from spawnsafe._platform import running_child, signal_handlers
from spawnsafe._project.modules import when_imported
from spawnsafe._project.origin import is_project, is_project_calling
from spawnsafe._project.parents_files import ParentsFiles, made_here


class _Replacement(wrapt.CallableObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """Passes for the stock function in all but its calls, since a module that is imported meanwhile may keep it."""

    def __init__(self, stock: Any, replacement: Callable[..., Any]) -> None:
        super().__init__(stock)
        self._self_replacement = replacement
        # A library with asynchronous I/O clears a folder on a thread of its own.
        self._self_is_for_all_threads = stock is shutil.rmtree

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _importing_thread == threading.get_ident() or (_importing_thread and self._self_is_for_all_threads):
            return self._self_replacement(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and type(self.__wrapped__) is types.FunctionType
        return types.MethodType(self, instance) if is_method else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next, (iter([self.__wrapped__]),)


_importing_thread: int | None = None


@contextlib.contextmanager
def repeating(first_import: float) -> Iterator[None]:
    """Run a block that repeats what the parent has run since the time `first_import`."""
    global _importing_thread
    if _importing_thread is not None:
        yield
        return

    def replace_in(module: str) -> None:
        for path, replacement in replacements[module].items():
            *classes, name = path.split(".")
            with contextlib.suppress(AttributeError):  # this release of a library lacks it
                owner = functools.reduce(getattr, classes, sys.modules[module])
                files.callback(_restore, owner, name, stock := getattr(owner, name))
                setattr(owner, name, _Replacement(stock, replacement))

    with ParentsFiles(first_import) as files, _same_surroundings():
        replacements, _importing_thread = files.replacements() | _REPLACEMENTS, threading.get_ident()
        try:
            files.callback(when_imported(replacements, replace_in))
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


def _register_exit_handler(stock: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leave the project's handlers to the parent, whose files they may remove, unless one names a file made here."""
    paths = [Path(each).absolute() for each in args if isinstance(each, str | os.PathLike)]
    is_direct = is_project(sys._getframe(2).f_globals)  # `weakref.finalize` registers its own on first use
    return function if is_direct and made_here.isdisjoint(paths) else stock(function, *args, **kwargs)


def _set_signal_handler(stock: Any, signalnum: int, handler: Any) -> Any:
    """Leave the project's handlers to the parent's state, which has those that are still set."""
    is_projects = is_project(getattr(handler, "__globals__", {}))
    return signal_handlers.get(signalnum) if is_projects else stock(signalnum, handler)


def _start_thread(stock: Any, thread: threading.Thread) -> None:
    """Keep the child from waiting at its exit for a thread that only `main()` would have stopped."""
    thread.daemon |= is_project_calling()
    stock(thread)


_REPLACEMENTS: dict[str, dict[str, Any]] = {
    "atexit": {"register": _register_exit_handler},
    "signal": {"signal": _set_signal_handler},
    "threading": {"Thread.start": _start_thread},
}
