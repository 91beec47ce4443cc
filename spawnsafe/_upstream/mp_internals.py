"""Private names of multiprocessing."""

from __future__ import annotations

import contextlib
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from spawnsafe._upstream.python_internals import thread_target


def forking_reducers() -> dict[type, Callable[[Any], Any]]:
    """The reducers that multiprocessing and torch have registered on ForkingPickler."""
    from multiprocessing.reduction import ForkingPickler

    return ForkingPickler._extra_reducers  # type: ignore[attr-defined]


@contextlib.contextmanager
def spawning(popen: Any) -> Iterator[None]:
    """Queues, locks and proxies pickle only while this thread claims to be starting a process."""
    from multiprocessing import context

    before = context.get_spawning_popen()
    context.set_spawning_popen(popen)
    try:
        yield
    finally:
        context.set_spawning_popen(before)


def is_spawning() -> bool:
    from multiprocessing import context

    return context.get_spawning_popen() is not None


def start_methods() -> dict[str, Any]:
    """The table in which `multiprocessing.get_context` looks a start method up."""
    from multiprocessing import context

    return context._concrete_contexts  # type: ignore[attr-defined]


# The static method through which a Process class starts its child, given the object to pickle.
POPEN_HOOK = "_Popen"


def pickling_process_types() -> dict[str, type]:
    """Return the Process class of each start method that pickles it."""
    return {name: start_methods()[name].Process for name in ("spawn", "forkserver") if name in start_methods()}


def stock_popen(method: str) -> Callable[[Any], Any]:
    """Return the function that starts a child for a start method."""
    return getattr(start_methods()[method].Process, POPEN_HOOK)


class ProcessStub:
    """Takes a Process's place in `Popen(process)`, which reads its name and pickles it."""

    def __init__(self, name: str, reduction: Callable[[], Any]) -> None:
        self.name = self._name = name
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction()


def process_settings(process: Any) -> dict[str, Any]:
    """What a process hands down to its children, among it "semprefix" and "tempdir"."""
    return process._config


def original_directory() -> str:
    """The working directory when multiprocessing was imported, against which it resolves the script's path."""
    from multiprocessing import process

    return process.ORIGINAL_DIR or ""  # type: ignore[attr-defined]


def is_bootstrapping() -> bool:
    """Whether this is a spawned child that is still importing the script or loading its Process."""
    import multiprocessing

    return getattr(multiprocessing.current_process(), "_inheriting", False)


def refuse_start_during_import() -> None:
    from multiprocessing import spawn

    spawn._check_not_importing_main()  # type: ignore[attr-defined]


def is_start_during_import(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "bootstrapping phase" in str(error)


# The keys of `get_preparation_data` that make a child import the main script.
MAIN_FROM_NAME, MAIN_FROM_PATH = "init_main_from_name", "init_main_from_path"


def run_spawned_child(pipe: int, parent_sentinel: int, tracker: int) -> int:
    """What a spawned interpreter does once it is up: read a Process from the pipe and run it."""
    from multiprocessing import resource_tracker, spawn

    resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
    return spawn._main(pipe, parent_sentinel)


def tracker_descriptor() -> int | None:
    from multiprocessing import resource_tracker

    return resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]


def interpreter_flags() -> list[str]:
    import subprocess

    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]


def is_multiprocessing_thread(thread: Any) -> bool:
    """Queue feeders and the resource sharer, both of which multiprocessing resets after a fork."""
    return getattr(thread_target(thread), "__qualname__", None) in ("Queue._feed", "_ResourceSharer._serve")


def popen_descriptors(popen: Any) -> list[int]:
    """The pipe ends that stay open after a child has ended, until its Process is closed."""
    held = getattr(popen.finalizer, "_args", None) or ()
    return [number for number in held if isinstance(number, int)]


def resource_sharer_descriptors() -> list[int]:
    from multiprocessing import resource_sharer

    listener = resource_sharer._resource_sharer._listener  # type: ignore[attr-defined]
    return [listener._listener._socket.fileno()] if listener else []


_script_globals: weakref.WeakKeyDictionary[types.ModuleType, dict[str, Any]] = weakref.WeakKeyDictionary()


def script_globals() -> dict[str, Any]:
    """The globals on which the main script's functions run.

    A spawned child runs the script in a temporary module and makes `__main__` a copy of it, so the real
    dictionary has to be found. It is the other one that holds the same `__file__` object.
    """
    main = sys.modules["__main__"]
    copy = vars(main)
    if copy.get("__name__") != "__mp_main__":
        return copy
    if main not in _script_globals:
        holders = (h for h in gc.get_referrers(copy["__file__"]) if type(h) is dict and h is not copy)
        _script_globals[main] = next((h for h in holders if h.get("__name__") == "__mp_main__"), copy)
    return _script_globals[main]
