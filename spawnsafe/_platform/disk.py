"""Makes what has been written to a file survive a power cut."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import IO


def sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "darwin":  # there fsync leaves the data in the drive's cache, to be written in any order
        import fcntl

        with contextlib.suppress(OSError):  # network file systems lack it
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
