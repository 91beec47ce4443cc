"""The parent's side of warm starts: keeps a helper that is_reusable the launch, and has it fork the ranks."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing import spawn, util
from typing import Any

from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import Report
from spawnsafe._upstream import mp_internals
from spawnsafe._warm import preload, server, variables
from spawnsafe._warm.popen import WarmPopen
from spawnsafe._warm.server import ReadyMessage, Request

_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]

_lock = threading.Lock()
_servers: list[WarmServer] = []  # the last is the current one; the others still have ranks


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _servers:
        _servers.pop().link.close()


os.register_at_fork(after_in_child=_forget_after_fork)


class WarmUnavailable(Exception):
    """No helper can be used, for the reason given."""


class WarmServer:
    def __init__(self, modules: list[str]) -> None:
        self.modules, self.environment, self.circumstances = modules, dict(os.environ), _circumstances()
        self.link, far_end = multiprocessing.Pipe()
        self._lock = threading.Lock()
        self.users = 0
        program = "import sys; sys.path[:] = sys.argv[2:]; del sys; __import__({0!r}, fromlist='_').main({1})"
        command = [spawn.get_executable(), *mp_internals.interpreter_flags(), "-c"]
        with far_end:
            self.process = subprocess.Popen(
                [*command, program.format(server.__name__, far_end.fileno()), "spawnsafe-warm", *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
            )
        try:
            self.link.send(modules)
            self.ready: ReadyMessage = self.link.recv()
        except (EOFError, OSError):
            self.ready = ReadyMessage("the helper died while it imported the libraries", set(), set())
        except BaseException:
            with self.process, self.link:
                self.process.kill()
            raise

    def is_reusable(self, modules: list[str]) -> bool:
        if variables.changed_since(self.environment, self.ready.variables, self.modules):
            return False
        if self.ready.problem:  # remember that, and don't pay for the imports at every launch
            return modules == self.modules
        has_all = self.ready.modules.union(self.modules).issuperset(modules)
        return has_all and self.circumstances == _circumstances() and self.process.poll() is None

    def popen(self, done_file: str) -> Callable[[Any], WarmPopen]:
        return functools.partial(WarmPopen, self._fork, done_file)

    def _fork(self, descriptors: list[int]) -> int:
        with self._lock, socket.fromfd(self.link.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
            channel.setblocking(True)
            try:
                self.link.send(Request(dict(os.environ), os.sched_getaffinity(0), len(descriptors)))
                for start in range(0, len(descriptors), server.DESCRIPTORS_PER_MESSAGE):
                    socket.send_fds(channel, [b"."], descriptors[start : start + server.DESCRIPTORS_PER_MESSAGE])
                return self.link.recv()
            except BaseException:
                self.circumstances = None  # the conversation is out of step, so this helper never is_reusable again
                raise


@contextlib.contextmanager
def reserve(receiver: ReceiverImports, report: Report) -> Iterator[WarmServer | None]:
    """Yield a helper for this launch. If none can be used, yield None and put the reason in the report."""
    helper = None
    named = [name for name, importable in receiver.modules.items() if importable]
    try:
        helper = _reserve(preload.wanted(named, receiver.script is not None))
    except WarmUnavailable as why:
        report.warnings.append(findings.finding_without_path("cold-start", "warm=True", str(why)))
    try:
        yield helper
    finally:
        if helper is not None:
            with _lock:
                helper.users -= 1


def _reserve(modules: list[str]) -> WarmServer:
    if sys.platform != "linux" or not hasattr(os, "sched_getaffinity"):
        raise WarmUnavailable("fork can be shown to be safe only on Linux")
    with _lock:
        if not _servers:
            util.Finalize(None, _retire_at_exit, exitpriority=-200)
        if not _servers or not _servers[-1].is_reusable(modules):
            known = _servers[-1].modules if _servers and not _servers[-1].ready.problem else []
            _servers.append(WarmServer(list(dict.fromkeys([*known, *modules]))))
        helper = _servers[-1]
        for old in _servers[:-1]:
            if not old.users:
                old.link.close()  # it leaves when its last rank has
            if old.process.poll() is not None:
                _servers.remove(old)
        if helper.ready.problem:
            helper.process.wait()
            raise WarmUnavailable(helper.ready.problem)
        helper.users += 1
    return helper


def _retire_at_exit() -> None:
    for helper in _servers:
        helper.link.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            helper.process.wait(2)


def _circumstances() -> object:
    """What a spawned process takes from its parent at exec, and a forked one could not be given later."""
    with open("/proc/self/status") as status:
        masks = [line for line in status if line.startswith(("Umask", "SigIgn"))]
    return (
        (list(sys.path), spawn.get_executable(), os.sched_getaffinity(0), os.geteuid(), os.getpgrp(), os.nice(0)),
        ([resource.getrlimit(limit) for limit in _LIMITS], [os.isatty(number) for number in (1, 2)], masks),
    )
