"""The parent's end of a server, and the source of idle children on Linux."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import popen_fork, resource_tracker, spawn, util
from typing import Any

from spawnsafe._ipc import hash_seed
from spawnsafe._platform import linux, running_child, system
from spawnsafe._upstream import mp_internals
from spawnsafe._warm import preload, server
from spawnsafe._warm.idle import IdleChild
from spawnsafe._warm.inputs import ImportRecord, StartConditions
from spawnsafe._warm.server import Role
from spawnsafe._warm.source import CannotPreload, Request

_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; del sys; __import__({0!r}, fromlist='_').main{1}"
_SECONDS_TO_EXIT = 2
# What talking to a server raises once it has been killed.
GONE = (EOFError, ConnectionError)


class ForkServer:
    """Keeps a server whose imports are those that a new process would make now."""

    def __init__(self) -> None:
        self._server: Server | None = None

    def start_early(self, modules: list[str]) -> None:
        self._server = self._server or Server.start()
        with contextlib.suppress(*GONE):
            self._server.import_modules(modules)

    def request(self, request: Request) -> Callable[[], list[IdleChild]]:
        """Ask for idle children, and return the function that waits for them."""
        return self.server_for(request).fork(request.count, Role.RANK if request.for_ranks else Role.WORKER)

    def server_for(self, request: Request) -> Server:
        """Return a server that has made the request's imports, or raise CannotPreload."""
        learns, known = request.allows(preload.LEARNED), self._server.modules if self._server else []
        try:
            if self._server and all(map(request.allows, known)) and self._server.serves(request.modules, learns):
                request.check(self._server.record)
                return self._server
            for _ in range(2):  # the first may be killed
                self.close()
                self._server = Server.start()
                with contextlib.suppress(*GONE):
                    self._server.import_modules([*request.modules, *filter(request.allows, known)], learns)
                    request.check(self._server.wait_for_record())
                    return self._server
            raise CannotPreload({"torch": "the warm server died while it imported the libraries"})
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None

    def close_after_fork(self) -> None:
        if self._server is not None:
            self._server.close_after_fork()


class Server:
    """The parent's end of a process that forks children. It is for one thread at a time."""

    def __init__(self, process: Any, link: Any, modules: Iterable[str] = ()) -> None:
        self.process, self._link, self.modules = process, link, list(modules)
        self._conditions, self.record = StartConditions.now(), ImportRecord()
        self._unanswered = 0
        # Of a fork whose children have yet to be adopted: the pipe of its answer, and the list that takes them.
        self._pending: tuple[Any, list[IdleChild]] | None = None

    @classmethod
    def start(cls) -> Server:
        link, far_end = multiprocessing.Pipe()
        with far_end, hash_seed.for_new_process() as seed:
            program = _PROGRAM.format(server.__name__, (far_end.fileno(), os.getpid(), seed))
            command = [spawn.get_executable(), *mp_internals.interpreter_flags(), "-c", program, "spawnsafe-warm"]
            process = subprocess.Popen([*command, *sys.path], stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()])
        return cls(process, link)

    def is_current(self) -> bool:
        """Whether it lives, and a new process would now make its imports and loads as it did."""
        return self.process.poll() is None and self._conditions.still_hold(self.record, self.modules)

    def serves(self, modules: list[str], learns: bool) -> bool:
        """Import what is missing. Return False if this server can't stand in for a new process."""
        with contextlib.suppress(*GONE):
            if not self._unanswered or self.is_current():  # or the wait would be in vain
                self.import_modules(modules, learns)
                self.wait_for_record()
                return self.is_current()
        return False

    def import_modules(self, modules: list[str], learns: bool = False) -> None:
        self.modules = list(dict.fromkeys([*self.modules, *modules]))
        self.ask(server.ImportRequest(modules, sys.argv, learns))

    def ask(self, request: server.ImportRequest | server.LoadRequest) -> None:
        self._adopt()
        self._unanswered += 1
        running_child.send(self._link, request, self.process)

    def wait_for_record(self) -> ImportRecord:
        while self._unanswered:
            running_child.wait_for(self._link, self.process)
            self.record = self._link.recv()
            self._unanswered -= 1
        return self.record

    def fork(self, count: int, role: Role) -> Callable[[], list[IdleChild]]:
        """Ask for idle children. Return the function that waits for them, and gives none if the server has died."""
        self._adopt()
        children: list[IdleChild] = []
        reply, far_end = multiprocessing.Pipe()
        self._pending = reply, children
        with far_end, contextlib.suppress(*GONE), self._killed_on_error():
            tracker = system.InheritedFile(resource_tracker.getfd())  # type: ignore[arg-type]
            running_child.send(self._link, server.ForkRequest(count, role, far_end, tracker), self.process)

        def wait() -> list[IdleChild]:
            self._adopt()
            return children

        return wait

    def close(self) -> None:
        """End the server. Its children don't need it."""
        self._adopt()
        with contextlib.suppress(OSError):
            running_child.send(self._link, None)
            self._link.poll(0 if self._unanswered else _SECONDS_TO_EXIT)
        self.process.kill()
        self.process.wait()
        self.close_after_fork()

    def close_after_fork(self) -> None:
        self._link.close()
        if isinstance(self.process, _AdoptedPopen):
            self.process.close()

    @contextlib.contextmanager
    def _killed_on_error(self) -> Iterator[None]:
        """After Ctrl-C in the middle of a message, nothing more can be said."""
        try:
            yield
        except BaseException:
            self.process.kill()
            raise

    def _adopt(self) -> None:
        if self._pending is None:
            return
        (reply, children), self._pending = self._pending, None
        with reply, contextlib.suppress(*GONE):  # the server has been killed, or could not fork
            running_child.wait_for(reply, self.process)
            with linux.adopting_orphans():
                forked = running_child.receive_object(reply)
                running_child.wait_for(reply, self.process)
            # If the server was killed at the last moment they are nobody's, and end as their links close.
            if all(linux.is_child(pid) for pid, _ in forked):
                children += [IdleChild(_AdoptedPopen(pid, link.fileno()), link) for pid, link in forked]


class _AdoptedPopen(popen_fork.Popen):
    """multiprocessing's handle on a child that this process has adopted."""

    method = "spawn"

    def __init__(self, pid: int, link: int) -> None:
        self.pid, self.returncode, self.sentinel = pid, None, os.dup(link)
        self.finalizer = util.Finalize(self, os.close, (self.sentinel,))
