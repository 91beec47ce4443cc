"""Accounts for OpenBLAS's threads without forking. They end at any fork, so they are no reason against one.

threadpoolctl could find the libraries, but importing it sets KMP_DUPLICATE_LIB_OK for the whole program. And once one
thread has set a count through it, it ignores the limits that the program's other threads ask for.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools

from spawnsafe._platform import linux

_OWN_THREADS = 1  # what `openblas_get_parallel` returns for a build that does not use OpenMP


def _libraries() -> list[ctypes.PyDLL]:
    found = []
    for file in linux.loaded_libraries(r"lib\w*openblas"):
        with contextlib.suppress(OSError):  # the file has been removed
            found.append(ctypes.PyDLL(file))
    return found


def stop_threads() -> None:
    """End the threads, as OpenBLAS's own fork handler does. They come back when next needed."""
    for library in _libraries():
        if hasattr(library, "blas_thread_shutdown_"):
            library.blas_thread_shutdown_()


def count_unstoppable_threads() -> int:
    """Return how many threads belong to builds that hide the function to stop them, as NumPy's does from 2.5."""
    count = 0
    for library, prefix, suffix in itertools.product(_libraries(), ("", "scipy_"), ("", "64_")):
        parallel, get, set_to = (
            getattr(library, f"{prefix}openblas_{name}{suffix}", None)
            for name in ("get_parallel", "get_num_threads", "set_num_threads")
        )
        if parallel and get and set_to and parallel() == _OWN_THREADS and not hasattr(library, "blas_thread_shutdown_"):
            set_to(get())  # restarts a pool that an earlier fork has ended, whose count would excuse other threads
            count += get() - 1
    return count
