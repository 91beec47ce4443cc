"""Gives a child that is already running what a new one gets as it starts: descriptors or handles, and surroundings."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import pickle
import socket
import sys
from collections.abc import Iterable, Iterator
from multiprocessing import context, reduction
from typing import Any

_DESCRIPTORS_PER_MESSAGE = 200  # Linux takes at most 253
_MORE, _END = b"+", b"."
_SECONDS_SUSPENDED = 3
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
    """Pickle an object as for a process start, and send it through a duplex pipe. `popen` is the reader's.

    This waits until the reader has the descriptors. Linux limits how many a user has in flight. On macOS, one that is
    closed in flight can arrive dead, and sending them into a full buffer fails.
    """
    collector, data, before = _Collector(), io.BytesIO(), context.get_spawning_popen()
    context.set_spawning_popen(popen if sys.platform == "win32" else collector)  # type: ignore[arg-type]
    try:
        (pickler := reduction.ForkingPickler(data)).dump(obj)
    finally:
        context.set_spawning_popen(before)
    if sys.platform != "win32":
        with _as_socket(link) as channel:
            for start in range(0, len(collector.descriptors), _DESCRIPTORS_PER_MESSAGE):
                socket.send_fds(channel, [_MORE], collector.descriptors[start : start + _DESCRIPTORS_PER_MESSAGE])
                wait_for(link, popen)
                if not channel.recv(1):
                    raise EOFError
            channel.sendall(_END)
    link.send_bytes(data.getvalue())
    del pickler  # until here it has kept alive the reducers' temporary objects, and so their descriptors


def wait_for(link: Any, popen: Any) -> None:
    """Wait until a process has written or ended. One that stays suspended, while this one runs, is killed."""
    suspended = 0
    while not link.poll(1):
        import psutil

        with contextlib.suppress(psutil.Error):
            is_stopped = popen is not None and psutil.Process(popen.pid).status() == psutil.STATUS_STOPPED
            suspended = suspended + 1 if is_stopped else 0
        if suspended == _SECONDS_SUSPENDED:
            popen.kill()


def receive(link: Any) -> bytes:
    """Return the next pickle from `send`, which must be loaded before another is received."""
    _received.clear()
    if sys.platform != "win32":
        with _as_socket(link) as channel:
            while (message := socket.recv_fds(channel, 1, _DESCRIPTORS_PER_MESSAGE))[0] == _MORE:
                if message[2] & socket.MSG_CTRUNC:
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                _received.extend(message[1])
                channel.sendall(_MORE)
        hide_from_programs(_received)
    return link.recv_bytes()


def hide_from_programs(descriptors: Iterable[int] | None = None) -> None:
    """Keep descriptors, by default all but the standard streams, from the programs that this process starts.

    torch's `torch_shm_manager` outlives a child, and would hold its sentinel and the resource tracker's pipe open.
    """
    if descriptors is None and os.path.isdir("/dev/fd"):
        descriptors = [number for number in map(int, os.listdir("/dev/fd")) if number > 2]
    for number in descriptors or ():
        with contextlib.suppress(OSError):  # the descriptor that listed the folder
            os.set_inheritable(number, False)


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


def set_environment(variables: dict[str, str]) -> None:
    present = dict(os.environ)
    for name in present.keys() - variables.keys():
        del os.environ[name]
    for name, value in variables.items() - present.items():
        os.environ[name] = value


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
        os.set_inheritable(number, True)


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
