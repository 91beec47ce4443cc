"""Lets the parent stop its ranks before SIGTERM ends it.

Elsewhere the janitor could do that afterwards, but in a container the parent's end kills every process at once.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yield what says whether SIGTERM has come. It takes effect on the way out, and a second one at once."""
    pid, received = os.getpid(), False

    def note(*_: object) -> None:
        nonlocal received
        received = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:  # another thread has forked
            signal.raise_signal(signal.SIGTERM)

    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, note)
    try:
        yield lambda: received
    finally:
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
            raise SystemExit(128 + signal.SIGTERM)  # process 1 is immune to the signal
