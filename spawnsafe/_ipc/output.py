"""Carries each rank's stdout and stderr through pipes, to be copied to `log_dir` and to where they were going.

In a notebook they are going to the running cell, and so is whatever else a rank shows, such as an image.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import spawn
from pathlib import Path
from typing import Any, NamedTuple

from spawnsafe._pickling.hosts import activate_hosts
from spawnsafe._platform import system

_STREAMS = {1: "stdout", 2: "stderr"}
_CHUNK = 1 << 16
_TIME_TO_DRAIN = 2.0
# A message for the notebook is a file. This marker names it in stdout, which keeps it in order with the prints.
# Unlike the message, the marker is short enough that no other thread's write can land inside it.
_MARKER = re.compile(rb"\0(message-[0-9a-f]{32})")
_MARKER_LENGTH = 41
# Does a copier's work after the launch. Its input is the pipe, and its argument is the log.
_RELAY = """
import os, sys
log = open(sys.argv[1], "ab", 0)
while data := os.read(0, 65536):
    for descriptor in (log.fileno(), 1):
        try: os.write(descriptor, data)
        except OSError: pass
"""

SendMessage = Callable[[Any], None]


class Notebook(NamedTuple):
    """How to reach the running cell. `write` and `show` must block rather than let output pile up."""

    write: Callable[[str, str], None]  # takes "stdout" or "stderr", and the text
    show: Callable[[Any], None]  # takes what a rank has sent
    set_up_rank: Callable[[SendMessage], None]  # runs in each rank


# An integration adds a function that returns the Notebook, if this process is the kernel of one.
notebook_finders: list[Callable[[], Notebook | None]] = []


class OutputPipes:
    """The parent's end. The copying is done here, so that a rank's last words survive its crash."""

    def __init__(self, log_dir: str | None) -> None:
        self._log_dir = log_dir
        self._copiers: list[_Copier] = []
        activate_hosts()
        self._notebook = next(filter(None, (find() for find in notebook_finders)), None)
        if log_dir:
            os.makedirs(log_dir, exist_ok=True)

    def open(self, index: int, folder: str) -> RankOutput:
        """Make the pipes for one rank, whose messages go through `folder`. Close the result once it has started."""
        ends = {}
        log = Path(self._log_dir, f"rank{index}.log") if self._log_dir else None
        for stream in _STREAMS if log or self._notebook else ():
            source, end = os.pipe()
            self._copiers.append(_Copier(source, log, stream, self._notebook, folder))
            ends[stream] = system.InheritedFile(end)
        return RankOutput(ends, self._notebook.set_up_rank if self._notebook else None, folder)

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

    def __init__(
        self, ends: dict[int, system.InheritedFile], set_up_notebook: Callable[[SendMessage], None] | None, folder: str
    ) -> None:
        self._ends, self._set_up_notebook, self._folder = ends, set_up_notebook, folder

    def redirect(self) -> None:
        """Replace the rank's descriptors, so that native output goes the same way as Python's."""
        for number, end in self._ends.items():
            os.dup2(end.fd, number)
            self._use_descriptor(number)
        if self._set_up_notebook is not None:
            self._set_up_notebook(functools.partial(_send_message, self._folder, os.dup(self._ends[1].fd)))
        self.close()

    def close(self) -> None:
        while self._ends:
            os.close(self._ends.popitem()[1].fd)

    def _use_descriptor(self, number: int) -> None:
        """Make Python's stream write whole lines to its descriptor, as they come."""
        name = _STREAMS[number]
        stream, inherited = getattr(sys, f"__{name}__"), getattr(sys, name)
        if self._set_up_notebook is not None:
            # A new stream, because the old one may be missing, unbuffered, or in another encoding.
            stream = open(number, "w", 1, "utf-8", "backslashreplace", "\n", closefd=False)  # noqa: SIM115
            if hasattr(inherited, "__dict__"):  # after a fork, log handlers and progress bars hold the kernel's stream
                vars(inherited).update(write=stream.write, flush=stream.flush)
        elif isinstance(stream, io.TextIOWrapper) and not stream.closed:
            stream.reconfigure(line_buffering=True)
        else:
            return
        setattr(sys, name, stream)


def _send_message(folder: str, pipe: int, message: Any) -> None:
    """Hand a message to the parent, and wait until it has been taken, so that messages can't pile up."""
    path = Path(folder, f"message-{os.urandom(16).hex()}")
    with contextlib.suppress(OSError, ValueError):  # the launch is over, or the rank has closed its streams
        sys.stdout.flush()
        sys.stderr.flush()
        path.write_bytes(pickle.dumps(message))
        os.write(pipe, f"\0{path.name}".encode())
        while path.exists():
            time.sleep(0.001)


class _Copier(threading.Thread):
    def __init__(self, source: int, log: Path | None, stream: int, notebook: Notebook | None, folder: str) -> None:
        super().__init__(name="spawnsafe-output", daemon=True)
        self._source, self._log = io.FileIO(source), log.open("ab", buffering=0) if log else None
        self._stream, self._notebook, self._folder = stream, notebook, folder
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._closing = threading.Lock()
        self._handed_over = False

    def run(self) -> None:
        held = b""
        with self._log or contextlib.nullcontext():
            while not self._handed_over and (data := self._source.read(_CHUNK)):
                if self._notebook is None:
                    self._write(data)
                else:
                    held = self._write_and_show(held + data, self._notebook)
            self._write(held)
        with self._closing:
            self._source.close()

    def hand_over(self) -> None:
        """Leave the copying to a process of its own, if something that a rank left running still holds the pipe.

        Without a log there is no need: the output is then for a notebook, and this thread lasts as long as its kernel.
        """
        with self._closing, contextlib.suppress(OSError):
            if self._log is not None and not self._source.closed:
                command = [spawn.get_executable(), "-S", "-c", _RELAY, os.fspath(self._log.name)]
                relay = subprocess.Popen(
                    command, stdin=self._source, stdout=self._stream, stderr=subprocess.DEVNULL, **system.DETACHED
                )
                self._handed_over = True
                threading.Thread(target=relay.wait, daemon=True).start()

    def _write_and_show(self, data: bytes, notebook: Notebook) -> bytes:
        """Pass on text and messages in their order. Return the end of the data if it may be half a marker."""
        *pairs, rest = _MARKER.split(data)
        for text, name in zip(pairs[::2], pairs[1::2], strict=True):
            self._write(text)
            path = Path(self._folder, name.decode())
            with contextlib.suppress(Exception):
                notebook.show(pickle.loads(path.read_bytes()))
            with contextlib.suppress(OSError):
                path.unlink()
        cut = rest.rfind(b"\0", 1 - _MARKER_LENGTH)
        self._write(rest if cut < 0 else rest[:cut])
        return b"" if cut < 0 else rest[cut:]

    def _write(self, data: bytes) -> None:
        """Write to the log and onwards. A full disk or a closed terminal must not stop the copying."""
        descriptors = [self._log.fileno()] if self._log else []
        if self._notebook is None:
            descriptors.append(self._stream)
        elif data:
            with contextlib.suppress(Exception):
                self._notebook.write(_STREAMS[self._stream], self._decode(data))
        for descriptor in descriptors:
            with contextlib.suppress(OSError), open(descriptor, "wb", closefd=False) as out:
                out.write(data)
