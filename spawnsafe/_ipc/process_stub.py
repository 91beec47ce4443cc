"""Starts a process so that our bootstrap runs in it first.

multiprocessing starts a child by pickling the Process object into a pipe. We pickle a stub in its place. The stub
unpickles as a call of our bootstrap, which imports the script and loads the payload, and only then gives the Process.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import spawn
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._ipc import hash_seed
from spawnsafe._pickling.converter import Call
from spawnsafe._platform import system
from spawnsafe._upstream import mp_internals

# Takes a Process, starts its child, and returns multiprocessing's handle on the child.
Popen = Callable[[Any], Any]

_preparation_lock = threading.RLock()


def _new_lock() -> None:
    global _preparation_lock
    _preparation_lock = threading.RLock()


system.after_fork_in_child(_new_lock)


def spawn_child(name: str, make_process: Call, popen: Popen, multiprocessing_imports_main: bool = False) -> Any:
    """Start a child that gets its Process object from `make_process`. Return its popen object."""
    with main_script_import(multiprocessing_imports_main), hash_seed.for_new_process() as seed:
        call = Call(_rebuild.last, Call(hash_seed.adopt, seed), make_process)
        return popen(mp_internals.ProcessStub(name, call.__reduce__))


@contextlib.contextmanager
def main_script_import(wanted: bool) -> Iterator[None]:
    """Say whether multiprocessing imports the script in the children that this thread starts.

    Usually it must not: our bootstrap does the import, in order to report a failure and to leave it out if need be.
    """
    thread = threading.get_ident()

    def preparation(name: str) -> dict[str, Any]:
        unset = multiprocessing.get_start_method(allow_none=True) is None
        data = stock(name)
        if threading.get_ident() == thread and data["start_method"] not in multiprocessing.get_all_start_methods():
            data["start_method"] = "spawn"  # the child doesn't know a library's own, such as joblib's "loky"
        if threading.get_ident() == thread and not wanted:
            data.pop(mp_internals.MAIN_FROM_NAME, None)
            data.pop(mp_internals.MAIN_FROM_PATH, None)
            if unset:  # asking for the default has fixed it, and `set_start_method` would now raise
                multiprocessing.set_start_method(None, force=True)
        return data

    vars(sys.modules["__main__"]).setdefault("__spec__", None)  # pdb removes it
    with _preparation_lock:
        stock, spawn.get_preparation_data = spawn.get_preparation_data, preparation
        try:
            yield
        finally:
            spawn.get_preparation_data = stock
