"""The parent's side of warm starts: keeps a helper that suits the launch, and has it fork the ranks."""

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
from spawnsafe._ranks.warm import preload, server, variables
from spawnsafe._ranks.warm.popen import WarmPopen
from spawnsafe._ranks.warm.server import Greeting, Request
from spawnsafe._report import findings
from spawnsafe._report.report import Report
from spawnsafe._upstream import mp_internals

_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]

_lock = threading.Lock()
_helpers: list[Helper] = []  # the last is the current one; the others still have ranks


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _helpers:
        _helpers.pop().link.close()


os.register_at_fork(after_in_child=_forget_after_fork)


class Spoiled(Exception):
    """No helper can be used, for the reason given."""


class Helper:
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
            self.greeting: Greeting = self.link.recv()
        except (EOFError, OSError):
            self.greeting = Greeting("the helper died while it imported the libraries", set(), set())
        except BaseException:
            with self.process, self.link:
                self.process.kill()
            raise

    def suits(self, modules: list[str]) -> bool:
        if variables.changed_since(self.environment, self.greeting.variables, self.modules):
            return False
        if self.greeting.spoiled:  # remember that, and don't pay for the imports at every launch
            return modules == self.modules
        has_all = self.greeting.modules.union(self.modules).issuperset(modules)
        return has_all and self.circumstances == _circumstances() and self.process.poll() is None

    def starter(self, done_file: str) -> Callable[[Any], WarmPopen]:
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
                self.circumstances = None  # the conversation is out of step, so this helper never suits again
                raise


@contextlib.contextmanager
def helper_if(wanted: bool, receiver: ReceiverImports, report: Report) -> Iterator[Helper | None]:
    """Yield a helper for this launch. If none can be used, yield None and put the reason in the report."""
    helper = None
    if wanted:
        named = [name for name, importable in receiver.modules.items() if importable]
        try:
            helper = _reserve(preload.wanted(named, receiver.script is not None))
        except Spoiled as why:
            report.warnings.append(findings.finding_without_path("cold-start", "warm=True", str(why)))
    try:
        yield helper
    finally:
        if helper is not None:
            with _lock:
                helper.users -= 1


def _reserve(modules: list[str]) -> Helper:
    if sys.platform != "linux" or not hasattr(os, "sched_getaffinity"):
        raise Spoiled("fork can be shown to be safe only on Linux")
    with _lock:
        if not _helpers:
            util.Finalize(None, _retire_at_exit, exitpriority=-200)
        if not _helpers or not _helpers[-1].suits(modules):
            known = _helpers[-1].modules if _helpers and not _helpers[-1].greeting.spoiled else []
            _helpers.append(Helper(list(dict.fromkeys([*known, *modules]))))
        helper = _helpers[-1]
        for old in _helpers[:-1]:
            if not old.users:
                old.link.close()  # it leaves when its last rank has
            if old.process.poll() is not None:
                _helpers.remove(old)
        if helper.greeting.spoiled:
            helper.process.wait()
            raise Spoiled(helper.greeting.spoiled)
        helper.users += 1
    return helper


def _retire_at_exit() -> None:
    for helper in _helpers:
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
