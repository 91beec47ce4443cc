"""Carries each rank's stdout and stderr through pipes, to be copied to `log_dir` and to where they were going."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import threading
import time
from multiprocessing import spawn
from pathlib import Path

from spawnsafe._platform import system

_STREAMS = {1: "stdout", 2: "stderr"}
_TIME_TO_DRAIN = 2.0
# Does a copier's work after the launch. Its input is the pipe, and its argument is the log.
_RELAY = """
import os, sys
log = open(sys.argv[1], "ab", 0)
while data := os.read(0, 65536):
    for descriptor in (log.fileno(), 1):
        try: os.write(descriptor, data)
        except OSError: pass
"""


class OutputPipes:
    """The parent's end. The copying is done here, so that a rank's last words survive its crash."""

    def __init__(self, log_dir: str | None) -> None:
        self._log_dir = log_dir
        self._copiers: list[_Copier] = []
        if log_dir:
            os.makedirs(log_dir, exist_ok=True)

    def open(self, index: int) -> RankOutput:
        """Make the pipes for one rank. Close the result once the rank has started."""
        ends = {}
        for stream in _STREAMS if self._log_dir else ():
            source, end = os.pipe()
            self._copiers.append(_Copier(source, Path(self._log_dir or "", f"rank{index}.log"), stream))
            ends[stream] = system.InheritedFile(end)
        return RankOutput(ends)

    def start(self) -> None:
        """Start copying. Threads must not run before the last rank has been forked."""
        for copier in self._copiers:
            if copier.ident is None:
                copier.start()

    def finish(self) -> None:
        self.start()
        deadline = time.monotonic() + _TIME_TO_DRAIN
        for copier in self._copiers:
            copier.join(max(0, deadline - time.monotonic()))
            copier.hand_over()


class RankOutput:
    """A rank's end."""

    def __init__(self, ends: dict[int, system.InheritedFile]) -> None:
        self._ends = ends

    def redirect(self) -> None:
        """Replace the rank's descriptors, so that native output goes the same way as Python's."""
        for number, end in self._ends.items():
            os.dup2(end.fd, number)
            stream = getattr(sys, f"__{_STREAMS[number]}__")
            if isinstance(stream, io.TextIOWrapper) and not stream.closed:
                stream.reconfigure(line_buffering=True)
                setattr(sys, _STREAMS[number], stream)  # a forked rank may have inherited a notebook's stream
        self.close()

    def close(self) -> None:
        while self._ends:
            os.close(self._ends.popitem()[1].fd)


class _Copier(threading.Thread):
    def __init__(self, source: int, log: Path, stream: int) -> None:
        super().__init__(daemon=True)
        self._source, self._log, self._stream = io.FileIO(source), log.open("ab", buffering=0), stream
        self._closing = threading.Lock()
        self._handed_over = False

    def run(self) -> None:
        with self._log:
            while not self._handed_over and (data := self._source.read(1 << 16)):
                for descriptor in (self._log.fileno(), self._stream):
                    # A full disk or a closed terminal must not stop the copying, or the rank would block.
                    with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as out:
                        out.write(data)
        with self._closing:
            self._source.close()

    def hand_over(self) -> None:
        """Leave the copying to a process of its own, if something that a rank left running still holds the pipe."""
        with self._closing, contextlib.suppress(OSError):
            if not self._source.closed:
                command = [spawn.get_executable(), "-S", "-c", _RELAY, os.fspath(self._log.name)]
                relay = subprocess.Popen(
                    command, stdin=self._source, stdout=self._stream, stderr=subprocess.DEVNULL, **system.DETACHED
                )
                self._handed_over = True
                threading.Thread(target=relay.wait, daemon=True).start()
