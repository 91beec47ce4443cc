"""Flushes a forked child's files as it ends, as a new process would."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys


def close_own_files() -> None:
    """Close the files that this child has opened. It leaves through `os._exit`, which would lose their buffers."""
    standard = (sys.stdin, sys.stdout, sys.stderr)
    own = [obj for obj in gc.get_objects() if issubclass(type(obj), logging.Handler | io.IOBase)]
    layers = (logging.Handler, io.TextIOBase, io.BufferedIOBase, object)
    # From the outside in, and a layer written in Python, such as gzip, before the native one below it.
    own.sort(key=lambda obj: ([isinstance(obj, layer) for layer in layers].index(True), type(obj).__module__ == "_io"))
    for obj in own:
        with contextlib.suppress(Exception):
            obj.flush() if any(obj is stream for stream in standard) else obj.close()
