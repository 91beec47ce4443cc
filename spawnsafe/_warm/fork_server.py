"""The parent's end of the warm server, which is the source of idle children on Linux."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import popen_fork, resource_tracker, spawn, util
from typing import Any

from spawnsafe._platform import linux, running_child, system
from spawnsafe._upstream import mp_internals
from spawnsafe._warm import server
from spawnsafe._warm.idle import IdleChild
from spawnsafe._warm.inputs import ImportRecord, StartConditions
from spawnsafe._warm.source import CannotPreload, Request

_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; del sys; __import__({0!r}, fromlist='_').main{1}"


class ForkServer:
    """Keeps a server whose imports are those that a new process would make now."""

    def __init__(self) -> None:
        self._server: _Server | None = None
        self._retired: list[subprocess.Popen[bytes]] = []
        # For each request whose children have yet to be adopted: the pipe of its answer, and the list that takes them.
        self._pending: collections.deque[tuple[Any, list[IdleChild]]] = collections.deque()
        self._adoption_lock = threading.Lock()

    def request(self, request: Request) -> Callable[[], list[IdleChild]]:
        """Ask for idle children, and return the function that waits for them."""
        self._adopt_pending()
        self._retired = [process for process in self._retired if process.poll() is None]
        try:
            if self._server is None or not self._server.prepare(request):
                known = self._server.modules if self._server else []
                self._retire()
                self._server = _Server()
                self._server.load([*request.modules, *filter(request.allows, known)])
            request.check(self._server.record)
            reply, far_end = multiprocessing.Pipe()
            with far_end:
                tracker = system.InheritedFile(resource_tracker.getfd())  # type: ignore[arg-type]
                running_child.send(
                    self._server.link, server.ForkRequest(request.count, far_end, tracker, request.for_ranks)
                )
        except BaseException:
            self._retire()
            raise
        children: list[IdleChild] = []
        self._pending.append((reply, children))

        def wait() -> list[IdleChild]:
            self._adopt_pending()
            return children

        return wait

    def close(self) -> None:
        self._retire()
        for process in self._retired:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)

    def close_after_fork(self) -> None:
        if self._server is not None:
            self._server.link.close()

    def _retire(self) -> None:
        """Let the server end. Its children don't need it."""
        if self._server is not None:
            self._server.link.close()
            self._retired.append(self._server.process)
            self._server = None

    def _adopt_pending(self) -> None:
        """Adopt the children of every request, other threads' too. The server takes one request at a time."""
        with self._adoption_lock:
            while self._pending:
                reply, children = self._pending.popleft()
                children += self._adopt(reply)

    def _adopt(self, reply: Any) -> list[IdleChild]:
        with reply:
            try:
                children = running_child.receive_object(reply)
                with linux.adopting_orphans():
                    reply.send_bytes(b"")
                    reply.poll(None)
            except (EOFError, OSError):  # the server has been killed, or could not fork
                return []
        for _, link in children:
            os.set_inheritable(link.fileno(), False)
        return [IdleChild(_AdoptedPopen(pid, link.fileno()), link) for pid, link in children]


class _Server:
    def __init__(self) -> None:
        self.conditions, self.record = StartConditions.now(), ImportRecord()
        self.modules: list[str] = []
        self.link, far_end = multiprocessing.Pipe()
        with far_end:
            program = _PROGRAM.format(server.__name__, (far_end.fileno(), os.getpid()))
            command = [spawn.get_executable(), *mp_internals.interpreter_flags(), "-c", program, "spawnsafe-warm"]
            self.process = subprocess.Popen(
                [*command, *sys.path], stdin=subprocess.DEVNULL, pass_fds=[far_end.fileno()]
            )

    def prepare(self, request: Request) -> bool:
        """Import what the request adds. Return False if this server can't serve it as a new process would."""
        if self.process.poll() is not None or not self.conditions.still_hold(self.record, self.modules):
            return False
        if not all(map(request.allows, self.modules)):
            return False
        if missing := [name for name in request.modules if name not in self.record.modules]:
            self.load(missing)
            return self.conditions.still_hold(self.record, self.modules)
        return True

    def load(self, modules: list[str]) -> None:
        self.modules = list(dict.fromkeys([*self.modules, *modules]))
        try:
            running_child.send(self.link, server.ImportRequest(modules, sys.argv))
            self.record = self.link.recv()
        except (EOFError, OSError):
            raise CannotPreload({"spawnsafe": "the warm server died while it imported the libraries"}) from None
        except BaseException:
            self.process.kill()
            raise


class _AdoptedPopen(popen_fork.Popen):
    """multiprocessing's handle on a child that this process has adopted."""

    method = "spawn"

    def __init__(self, pid: int, link: int) -> None:
        self.pid, self.returncode, self.sentinel = pid, None, os.dup(link)
        self.finalizer = util.Finalize(self, os.close, (self.sentinel,))
