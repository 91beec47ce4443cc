"""Native thread pools, which a forked child would wait on for ever unless they are gone at the fork."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import threading
from pathlib import Path

_OMP_PAUSE_SOFT = 1


def mapped(pattern: str) -> set[str]:
    """The loaded libraries whose file name starts with the pattern."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    files = {line[line.index("/") :] for line in lines if ".so" in line and "/" in line}
    return {file for file in files if re.match(pattern, os.path.basename(file))}


def pause_openmp() -> list[str]:
    """End this thread's OpenMP pools; they come back when next needed. Return the runtimes that would not."""
    stubborn = mapped(r"libi?omp\d*[-.]")
    for library in mapped(r"libgomp[-.]"):
        try:
            paused = ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_SOFT) == 0
        except (OSError, AttributeError):
            paused = False
        if not paused:
            stubborn.add(library)
    return sorted(stubborn)


def drop_fork_aware_pools() -> None:
    """OpenBLAS and its like end their threads at any fork, so make one whose child does nothing."""
    libc = ctypes.PyDLL(None)  # keeps the GIL, and runs none of Python's fork hooks
    fork, leave = libc.fork, libc["_exit"]
    pid = fork()
    if pid == 0:
        leave(0)
    if pid > 0:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program may reap children itself
            # If another thread had asked for the GIL, the child is waiting for ever to hand it over.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def flush_native_output() -> None:
    ctypes.CDLL(None).fflush(None)


def is_progress_monitor(thread: threading.Thread) -> bool:
    return thread.name == "tqdm_monitor" and hasattr(thread, "exit")


def quieten() -> None:
    """The last step before a fork. No tensor work may follow it."""
    for thread in filter(is_progress_monitor, threading.enumerate()):
        thread.exit()  # type: ignore[attr-defined]  # the next progress bar starts another
    flush_native_output()  # or each rank would write it again
    pause_openmp()
