"""Gives a child that is already running what a new one gets as it starts: descriptors or handles, and surroundings."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any

_DESCRIPTORS_PER_MESSAGE = 200  # Linux takes at most 253
# The descriptors that came with the latest message.
_received: list[int] = []


class _Descriptor:
    def __init__(self, index: int) -> None:
        self.index = index

    def detach(self) -> int:
        return _received[self.index]


class _Collector:
    """Takes the place of the process that is being started, and notes the descriptors that reducers hand to it."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.descriptors.append(fd)
        return len(self.descriptors) - 1


def send(link: Any, obj: object, popen: Any = None) -> None:
    """Pickle an object as for a process start, and send it through a duplex pipe. `popen` is the reader's."""
    collector, data, before = _Collector(), io.BytesIO(), context.get_spawning_popen()
    context.set_spawning_popen(popen if sys.platform == "win32" else collector)  # type: ignore[arg-type]
    try:
        (pickler := reduction.ForkingPickler(data)).dump(obj)
    finally:
        context.set_spawning_popen(before)
    link.send_bytes(len(collector.descriptors).to_bytes(4, "little") + data.getvalue())
    if sys.platform != "win32":
        with _as_socket(link) as channel:
            for start in range(0, len(collector.descriptors), _DESCRIPTORS_PER_MESSAGE):
                socket.send_fds(channel, [b"."], collector.descriptors[start : start + _DESCRIPTORS_PER_MESSAGE])
    del pickler  # until here it has kept alive the reducers' temporary objects, and so their descriptors


def receive(link: Any) -> bytes:
    """Return the next pickle from `send`, which must be loaded before another is received."""
    message = link.recv_bytes()
    _received.clear()
    if sys.platform != "win32":
        with _as_socket(link) as channel:
            while len(_received) < int.from_bytes(message[:4], "little"):
                if not (more := socket.recv_fds(channel, 1, _DESCRIPTORS_PER_MESSAGE)[1]):
                    raise EOFError
                _received.extend(more)
    return message[4:]


def receive_object(link: Any) -> Any:
    return pickle.loads(receive(link))


def environment() -> dict[str, str]:
    """Return the variables that a new process would get. Unlike `os.environ`, they include what native code has set."""
    if sys.platform != "linux":
        return dict(os.environ)
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.pythonapi, "environ")
    found: list[tuple[str, str, str]] = []
    while entries and (entry := entries[len(found)]) is not None:
        found.append(os.fsdecode(entry).partition("="))
    return {name: value for name, _, value in reversed(found) if name}


class StandardStreams:
    """Loading this object makes the sender's standard streams the reader's. On Windows, both share a console."""

    def __reduce__(self) -> tuple[Any, ...]:
        streams = {}
        if sys.platform != "win32":
            for number in range(3):
                with contextlib.suppress(OSError):  # the stream is closed
                    if os.get_inheritable(number):
                        streams[number] = reduction.DupFd(number)
        return _take_streams, (streams,)


def _take_streams(streams: dict[int, _Descriptor]) -> None:
    for number, stream in streams.items():
        if (fd := stream.detach()) != number:
            os.dup2(fd, number)
            os.close(fd)


def fixed_at_start() -> object:
    """Return what a new process would take over from this one, and a running one can't be given."""
    if sys.platform == "win32":
        return None
    import resource

    limits = [resource.getrlimit(limit) for name, limit in vars(resource).items() if name.startswith("RLIMIT_")]
    fixed: list[object] = [limits, os.geteuid(), os.getpgrp(), os.nice(0), os.isatty(1), os.isatty(2)]
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as status:
        fixed += [line for line in status if line.startswith((b"Umask", b"SigIgn", b"Cpus_allowed:"))]
    return fixed


if sys.platform != "win32":

    @contextlib.contextmanager
    def _as_socket(link: Any) -> Iterator[socket.socket]:
        with socket.fromfd(link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
            channel.setblocking(True)  # `socket.setdefaulttimeout` would have made the link non-blocking
            yield channel
