"""Lets the parent stop its ranks before SIGTERM ends it.

Elsewhere the janitor could do that afterwards, but in a container the parent's end kills every process at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator

# Unlike `signal.getsignal`, this sees a handler that native code has set, as `faulthandler.register` does.
_handler_in_force = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_terminated: set[int] = set()  # by id, because a forked child inherits this


def is_pending() -> bool:
    """Only for the main thread, which will not come back from its wait. Another would take the end for success."""
    return os.getpid() in _terminated and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A SIGTERM that nobody handles takes effect on the way out, and a second one at once."""
    if threading.current_thread() is not threading.main_thread() or _handler_in_force(signal.SIGTERM):
        yield
        return
    pid = os.getpid()

    def note(*_: object) -> None:
        _terminated.add(pid)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:  # another thread has forked
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, note)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if is_pending():
            signal.raise_signal(signal.SIGTERM)
            _terminated.clear()
            raise SystemExit(128 + signal.SIGTERM)  # process 1 is immune to the signal
