"""A small process that outlives the parent, to clean up a launch whose parent was killed.

It is imported as a top-level module, and imports next to nothing until it is needed, which is almost never.
The parent-death signal is not enough: it reaches no descendant, and removes no file.
"""

import os
import select
import signal
import sys


def main(module: str, parent: str, folder: str, started: str, grace_period: str, *path: str) -> None:
    """Wait for the parent to end, and then call `clean_up_after_parent` of the named module."""
    ranks = _read_until_parent_ends(int(parent))
    sys.path[:] = path
    __import__(module)
    sys.modules[module].clean_up_after_parent(folder, float(started), float(grace_period), ranks.decode().splitlines())


def _read_until_parent_ends(parent: int) -> bytes:
    if sys.platform == "win32":
        return sys.stdin.buffer.read()
    # A scheduler may signal every process of the job, whatever its session.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    received = b""
    while True:
        # The end of the pipe is not the only sign, since the parent's forked children keep it open.
        is_gone = os.getppid() != parent
        if select.select([0], [], [], 0 if is_gone else 0.2)[0]:
            if not (more := os.read(0, 1 << 16)):
                return received
            received += more
        elif is_gone:
            return received
