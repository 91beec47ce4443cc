"""The warm helper: a process that has imported the libraries, has done nothing else, and forks ranks.

multiprocessing's fork server can't hand a child the environment or the streams of the moment, takes at
most 250 descriptors, and listens on a socket; so this is a small one of our own, on a private pair.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
from multiprocessing import connection
from typing import NamedTuple

from spawnsafe._fork import child, process
from spawnsafe._pickling.gc_pause import gc_paused
from spawnsafe._upstream import mp_internals, python_internals
from spawnsafe._warm import variables
from spawnsafe._warm.preload import is_users_own

DESCRIPTORS_PER_MESSAGE = 200
# In a rank: the descriptors that came with its request, after the fixed ones.
inherited: list[int] = []


class ReadyMessage(NamedTuple):
    problem: str | None  # why this helper can't fork
    variables: set[str]  # those that Python code read during the imports
    modules: set[str]


class Request(NamedTuple):
    """Followed by the descriptors: status pipe, data pipe, tracker, stdin, stdout, stderr, and the rest."""

    environment: dict[str, str]
    cpus: set[int]
    descriptors: int


def main(descriptor: int) -> None:
    link, parent = connection.Connection(descriptor), os.getppid()
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent and the ranks
    before = dict(os.environ)
    with variables.recording() as recorded, gc_paused():
        problem = _preload(link.recv())
        gc.freeze()  # or each rank's first collection would copy every page
    set_by_imports = dict(os.environ.items() - before.items())
    sys.stdout.flush()
    link.send(ReadyMessage(problem, recorded, set(sys.modules)))
    forked = None if problem else _serve(link, parent)
    if forked is None:
        python_internals.run_exit_handlers()
        os._exit(0)
    request, descriptors = forked
    signal.signal(signal.SIGINT, interrupt)
    os.environ.clear()
    os.environ.update(request.environment | set_by_imports)
    os.sched_setaffinity(0, request.cpus)
    sys.exit(_become_rank(*descriptors))


def _preload(names: list[str]) -> str | None:
    own = set(filter(is_users_own, list(sys.modules)))
    for name in names:
        if name in sys.modules:
            continue
        with contextlib.suppress(Exception):  # a rank that needs it will meet the error, and report it
            importlib.import_module(name)
        if blockers := process.blockers(asked_for=True):
            return f"importing {name} leaves {blockers[0].path}, which rules out fork"
        if mine := set(filter(is_users_own, list(sys.modules))) - own:
            return f"importing {name} imports {min(mine)}, which is not installed and so may change"
    return None


def _serve(link: connection.Connection, parent: int) -> tuple[Request, list[int]] | None:
    """Return in each new rank, with its request, and in the helper when it has nothing left to do."""
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    statuses: dict[int, int] = {}
    while os.getppid() == parent and (statuses or not link.closed):
        ready = connection.wait([woken] if link.closed else [woken, link], 0.25)
        if woken in ready:
            os.read(woken, 1 << 12)
            _report_exits(statuses)
        if link not in ready:
            continue
        try:
            request = link.recv()
            status, *descriptors = _receive_descriptors(link, request.descriptors)
        except (EOFError, OSError):
            link.close()
            continue
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            link.close()
            for unwanted in (woken, waker, status, *statuses.values()):
                os.close(unwanted)
            return request, descriptors
        statuses[pid] = status
        for handed_on in descriptors:
            os.close(handed_on)
        with contextlib.suppress(OSError):
            link.send(pid)
    return None


def _receive_descriptors(link: connection.Connection, count: int) -> list[int]:
    descriptors: list[int] = []
    with socket.fromfd(link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
        channel.setblocking(True)
        while len(descriptors) < count:
            if not (more := socket.recv_fds(channel, 1, DESCRIPTORS_PER_MESSAGE)[1]):
                raise EOFError
            descriptors += more
    return descriptors


def _report_exits(statuses: dict[int, int]) -> None:
    for pid in list(statuses):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with contextlib.suppress(OSError), open(statuses.pop(pid), "w") as pipe:
                pipe.write(str(os.waitstatus_to_exitcode(status)))


def _become_rank(data: int, tracker: int, stdin: int, stdout: int, stderr: int, *rest: int) -> int:
    for number, stream in enumerate((stdin, stdout, stderr)):
        os.dup2(stream, number)
        os.close(stream)
    inherited[:] = rest
    importlib.invalidate_caches()
    python_internals.disown_finalizers()
    child.reseed()
    return mp_internals.run_spawned_child(data, os.dup(data), tracker)


class InheritedDescriptor:
    def __init__(self, index: int) -> None:
        self.index = index

    def detach(self) -> int:
        return inherited[self.index]
