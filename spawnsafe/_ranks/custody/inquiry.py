"""Asks a running rank what it is doing, before it is stopped.

A rank inside an `except` or `finally` block has not failed yet, but may be saving its work after an
interrupt, or hold the exception that has already brought its peers down.
"""

from __future__ import annotations

import os
import signal

# Schedulers use SIGUSR1 and SIGUSR2; this one is ignored by default.
SIGNAL = signal.SIGURG
# The answers, posted on the board: the exception in hand, by rank, and that it is an interrupt, by process id.
HANDLING, INTERRUPTED = "handling", "interrupted"


def is_tidying_up(folder: str, pid: int) -> bool:
    return os.path.exists(os.path.join(folder, f"{INTERRUPTED}-{pid}"))


def follows_interrupt(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__context__
    return False
