"""Takes the import of the main script out of multiprocessing's hands, and does it when we choose."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator
from multiprocessing import spawn
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._upstream import mp_internals

_patching = threading.RLock()


def _new_lock_after_fork() -> None:
    global _patching
    _patching = threading.RLock()


os.register_at_fork(after_in_child=_new_lock_after_fork)


@contextlib.contextmanager
def main_script_import(wanted: bool) -> Iterator[None]:
    """Holds for starts by this thread. A rank never wants it: it does the import itself, to report on it."""
    thread = threading.get_ident()

    def preparation(name: str) -> dict[str, Any]:
        unset = multiprocessing.get_start_method(allow_none=True) is None
        data = stock(name)
        if threading.get_ident() == thread and not wanted:
            data.pop(mp_internals.MAIN_FROM_NAME, None)
            data.pop(mp_internals.MAIN_FROM_PATH, None)
            if unset:  # asking for the default has fixed it, and `set_start_method` would now raise
                multiprocessing.set_start_method(None, force=True)
        return data

    vars(sys.modules["__main__"]).setdefault("__spec__", None)  # pdb removes it
    with _patching:
        stock, spawn.get_preparation_data = spawn.get_preparation_data, preparation
        try:
            yield
        finally:
            spawn.get_preparation_data = stock


def import_main(script: dict[str, str]) -> None:
    """In the child. Without a script, its empty `__main__` is left for the sender's code to move into."""
    if script:
        spawn.prepare(script)
    elif mp_internals.is_bootstrapping():
        _rebuild.empty_main.append(sys.modules["__main__"])
