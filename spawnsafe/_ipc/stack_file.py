"""The file into which a rank or worker writes its stacks, and how other processes get them from there.

The first line says whose file it is, and faulthandler appends the rest. Within a launch the files are in its status
folder. Elsewhere they have no name, since nobody could remove them after a kill.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

from spawnsafe._platform import stack_dumps, system
from spawnsafe._report import stacks
from spawnsafe._upstream import loader_internals

_HEADER = re.compile(rb"spawnsafe stacks (\d+) (.+)\n")
_TIME_TO_ANSWER = 1.0
_TIME_TO_WRITE = 0.1  # a dump has no last line, so it counts as whole once it has not grown for this long


class Owner(NamedTuple):
    """A rank or worker."""

    name: str = ""  # such as "rank 0's worker 2"; empty for a process that is neither
    folder: str | None = None  # for the files of the workers of its launch
    fd: int = -1

    def child(self, worker_id: int | None) -> Owner:
        """Return the Owner that a child of this process is to become. It adds its own process id if that is needed."""
        prefix = f"{self.name}'s " if self.name else ""
        return Owner(prefix + ("process {pid}" if worker_id is None else f"worker {worker_id}"), self.folder)


this_process = Owner()


def start(owner: Owner, deadline: float | None = None) -> None:
    """Answer requests for this process's stacks from now on. An owner without a descriptor gets a new file."""
    _become(owner)
    stack_dumps.write_on_request(this_process.fd, deadline)


def start_in_loader_worker(owner: Owner, file: system.InheritedFile | None) -> None:
    start(owner._replace(fd=file.fd) if file else owner)
    write_on_interrupt()


def after_loader_worker_has_loaded(started: None, process: object) -> object:
    loader_internals.after_worker_signal_handlers(write_on_interrupt)
    return process


def write_on_interrupt() -> None:
    """Ctrl-C reaches all processes of a job at once, so this one may be gone before anyone can ask where it was."""
    stack_dumps.write_on_interrupt(this_process.fd)


def owner_pid(file: IO[bytes]) -> int | None:
    header = _HEADER.match(file.read(1024))
    return int(header[1]) if header else None


def opened(paths: Iterable[str | Path], stack: contextlib.ExitStack) -> list[IO[bytes]]:
    """Open those of the files that still exist."""
    files: list[IO[bytes]] = []
    for path in paths:
        with contextlib.suppress(OSError):
            files.append(stack.enter_context(open(path, "rb", 0)))  # noqa: SIM115
    return files


def collect(files: list[IO[bytes]], max_age: float = 0) -> list[tuple[str, str]]:
    """Return the name and the dump of each process. One that has no dump of `max_age` seconds is asked for one.

    A process that has ended is left out, unless it has such a dump. One that doesn't answer has an empty one.
    """
    wanted, deadline = [], time.monotonic() + _TIME_TO_ANSWER
    for file in files:
        if header := _HEADER.match(content := _read(file)):
            pid, start = int(header[1]), len(content)
            if start > header.end() and time.time() - os.fstat(file.fileno()).st_mtime < max_age:
                start = header.end()
            elif system.is_alive(pid):
                with contextlib.suppress(OSError):
                    stack_dumps.request(pid)
            wanted.append((header[2].decode(), pid, file, start))
    dumps: list[tuple[str, bytes]] = []
    while True:
        time.sleep(_TIME_TO_WRITE)
        before, dumps = dumps, []
        for name, pid, file, start in wanted:
            may_answer = system.is_alive(pid)
            if (dump := _read(file)[start:]) or may_answer:
                dumps.append((name, dump))
        if (dumps == before and all(dump for _, dump in dumps)) or time.monotonic() > deadline:
            return [(name, stacks.last_dump(dump)) for name, dump in dumps]


def _read(file: IO[bytes]) -> bytes:
    """Read a file without its position, which the process that writes to it may share."""
    with contextlib.suppress(ValueError), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[:]
    return b""  # an empty file can't be mapped


def _become(owner: Owner) -> None:
    global this_process
    fd = _new_file(owner.folder) if owner.fd < 0 else owner.fd
    if this_process.name:  # after a fork, faulthandler still has the number of the parent's file
        os.dup2(fd, this_process.fd)
        os.close(fd)
        fd = this_process.fd
    os.set_inheritable(fd, False)
    this_process = Owner(owner.name.format(pid=os.getpid()), owner.folder, fd)
    with contextlib.suppress(OSError):  # a full disk must not stop the work
        os.write(fd, f"spawnsafe stacks {os.getpid()} {this_process.name}\n".encode())


def _new_file(folder: str | None) -> int:
    if folder is not None:
        with contextlib.suppress(OSError):  # this process may have outlived its launch
            Path(folder).mkdir(exist_ok=True)
            for path in Path(folder).iterdir():
                if not stack_dumps.exists(int(path.name)):
                    path.unlink(missing_ok=True)
            with open(os.path.join(folder, str(os.getpid())), "wb") as named:
                return os.dup(named.fileno())
    with system.anonymous_file() as file:
        return os.dup(file.fileno())


def _after_fork() -> None:
    if this_process.name:
        iterator = loader_internals.starting_iterator()
        _become(this_process.child(None if iterator is None else len(loader_internals.workers(iterator))))
        if iterator is not None:
            loader_internals.after_worker_signal_handlers(write_on_interrupt)


system.after_fork_in_child(_after_fork)
