"""The effects of a repeated import on the process itself: its environment, handlers, threads and locks."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from spawnsafe._platform import running_child, signal_handlers
from spawnsafe._project.origin import is_project, is_project_calling
from spawnsafe._project.reimport.repeated_import import RepeatedImport, Replacements, made_here, started_here


@contextlib.contextmanager
def same_surroundings() -> Iterator[None]:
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


def _register_exit_handler(_: RepeatedImport, stock: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Leave the project's handlers to the parent, whose files they may remove, unless one names a file made here."""
    paths = [Path(each).absolute() for each in args if isinstance(each, str | os.PathLike)]
    is_direct = is_project(sys._getframe(2).f_globals)  # `weakref.finalize` registers its own on first use
    return function if is_direct and made_here.isdisjoint(paths) else stock(function, *args, **kwargs)


def _set_signal_handler(_: RepeatedImport, stock: Any, signalnum: int, handler: Any) -> Any:
    """Leave the project's handlers to the parent's state, which has those that are still set."""
    is_projects = is_project(getattr(handler, "__globals__", {}))
    return signal_handlers.get(signalnum) if is_projects else stock(signalnum, handler)


def _start_thread(repeat: RepeatedImport, stock: Any, thread: threading.Thread) -> None:
    """Count a thread as part of the import. At its exit the child doesn't wait for one that `main()` would stop."""
    repeat.threads.add(thread)
    started_here.add(thread)
    thread.daemon |= is_project_calling()
    stock(thread)


def _lock(_: RepeatedImport, stock: Any, *args: Any) -> None:
    """Lock a file only for a library's import. The parent may still hold what the project's top has locked."""
    tops = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>")
    if not is_project(next(tops, {})):
        stock(*args)


REPLACEMENTS: Replacements = {
    "atexit": {"register": _register_exit_handler},
    "fcntl": {"flock": _lock, "lockf": _lock},
    "signal": {"signal": _set_signal_handler},
    "threading": {"Thread.start": _start_thread},
}
