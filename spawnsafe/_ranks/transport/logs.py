"""`log_dir`: each rank's output goes through a pipe, to be copied to its file and to where it was going."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

_STREAMS = (1, 2)


class Logs:
    """The parent's end. The copying is done here, so that a rank's last words survive its crash."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._copiers: list[threading.Thread] = []

    def pipes(self, index: int) -> list[Connection]:
        """The ends to which a rank sends its stdout and stderr."""
        ends = []
        for stream in _STREAMS:
            log = (self._folder / f"rank{index}.log").open("ab", buffering=0)
            source, end = multiprocessing.Pipe(duplex=False)
            self._copiers.append(threading.Thread(target=_copy, args=(source, log, stream), daemon=True))
            ends.append(end)
        return ends

    def start(self) -> None:
        for copier in self._copiers:
            if copier.ident is None:
                copier.start()

    def finish(self) -> None:
        self.start()
        deadline = time.monotonic() + 2  # something that a rank has left running may hold its pipes for good
        for copier in self._copiers:
            copier.join(max(0, deadline - time.monotonic()))


def _copy(source: Connection, log: io.FileIO, stream: int) -> None:
    with source, log:
        while data := os.read(source.fileno(), 1 << 16):
            for descriptor in (log.fileno(), stream):
                # A full disk or a closed terminal must not stop the copying, or the rank would block.
                with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as out:
                    out.write(data)


def redirect(ends: list[Connection]) -> None:
    """In the rank. The descriptors themselves are replaced, so native output goes the same way."""
    for end, number, name in zip(ends, _STREAMS, ("stdout", "stderr"), strict=False):
        os.dup2(end.fileno(), number)
        end.close()
        stream = getattr(sys, f"__{name}__")
        if isinstance(stream, io.TextIOWrapper) and not stream.closed:
            stream.reconfigure(line_buffering=True)
            setattr(sys, name, stream)  # a forked rank may have inherited a stand-in, such as a notebook's
