"""Gives the job's terminal to one process at a time."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import time

import psutil


class Terminal:
    """Raises OSError if there is no terminal. The system frees the lock of a process that dies."""

    def __init__(self) -> None:
        source, sink = ("CONIN$", "CONOUT$") if sys.platform == "win32" else (_device(),) * 2
        self.input = open(source, errors="replace", opener=_open)  # noqa: SIM115
        self.output = open(sink, "w", 1, errors="backslashreplace", opener=_open)  # noqa: SIM115
        if sys.platform == "win32":  # a console has no lock, so it is given a byte far beyond the end of this file
            self._lock = open(__file__, "rb", 0)  # noqa: SIM115
            self._lock.seek(1 << 30 | ctypes.windll.kernel32.GetConsoleWindow() % (1 << 30))

    def set_locked(self, locked: bool) -> None:
        """Wait until no other process has the terminal and take it, or give it up."""
        if sys.platform == "win32":
            import msvcrt

            while True:
                with contextlib.suppress(PermissionError):
                    return msvcrt.locking(self._lock.fileno(), msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)
                time.sleep(0.05)
        else:
            import fcntl

            fcntl.flock(self.input, fcntl.LOCK_EX if locked else fcntl.LOCK_UN)


def _open(path: str, flags: int) -> int:
    return os.open(path, os.O_RDWR | getattr(os, "O_NOCTTY", 0))


def _device() -> str:
    """Prefer the terminal's own name, since a lock on /dev/tty would hold for every terminal of the machine."""
    names = [psutil.Process().terminal(), *(os.ttyname(fd) for fd in range(3) if os.isatty(fd))]
    return next((name for name in names if name and os.access(name, os.R_OK | os.W_OK)), "/dev/tty")
