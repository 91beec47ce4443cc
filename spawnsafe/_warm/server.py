"""What runs in a server: a process that has imported or loaded what children need, and forks them.

multiprocessing's fork server can't hand a child the environment or the streams of the moment, takes at most 250
descriptors, listens on a socket, and stays its children's parent. This one talks through a private pair of sockets,
and forks through a short-lived middle process, at whose end the real parent adopts the children. So they are
waited for, signalled and watched exactly as spawned ones are.

The first server imports libraries. A child can be a server in turn, and load more on top.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import io
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from spawnsafe._child import rank
from spawnsafe._fork import child, process
from spawnsafe._ipc import hash_seed
from spawnsafe._platform import linux, running_child, system
from spawnsafe._state import fork_hooks
from spawnsafe._upstream import mp_internals, python_internals, torch_internals
from spawnsafe._warm import idle
from spawnsafe._warm.importer import Importer
from spawnsafe._warm.late_imports import LateImports

_NATIVE_FILE = io.IOBase.__mro__[1]  # much quicker to test for than the abstract class
_SECONDS_TO_EXIT = 5


class Role(enum.Enum):
    RANK = enum.auto()
    WORKER = enum.auto()
    SERVER = enum.auto()


class ImportRequest(NamedTuple):
    """Is answered with an ImportRecord."""

    modules: list[str]
    argv: list[str]  # an import may parse it
    learns: bool  # whether to import what ranks have imported late, too


class LoadRequest(NamedTuple):
    """Has the server run the project's code, as a child would while it starts. Is answered with an ImportRecord."""

    surroundings: object
    load: Callable[[], None]


class ForkRequest(NamedTuple):
    children: int
    role: Role
    reply: Connection  # gets each child's id and link; the server closes it once the children are orphans
    tracker: system.InheritedFile


def main(descriptor: int, parent: int, seed: str | None) -> NoReturn:
    hash_seed.adopt(seed)
    linux.block_interrupts(True)  # Ctrl-C is for the parent and its children
    fork_hooks.registered()  # in a child, the search would have to thaw the heap
    _Server(Connection(descriptor), parent).serve()


class _Server:
    def __init__(self, link: Connection, parent: int) -> None:
        self._link, self._parent = link, parent
        self._late_imports, self._learns = LateImports(), False
        self._own_files = linux.files_and_sockets()
        self._importer = Importer(self._obstacle_after_import)
        self._has_loaded = self._has_forked = False
        self._own_descriptors: dict[int, str] = {}
        # What loads have left open: descriptors, and the file objects that may have a buffer to write.
        self._descriptors: set[int] = set()
        self._files: list[Any] = []

    def serve(self) -> NoReturn:
        while (request := self._next_request()) is not None:
            if isinstance(request, ForkRequest):
                self._fork(request)
                continue
            if isinstance(request, LoadRequest):
                self._load(request.load)
            else:
                sys.argv, self._learns = request.argv, request.learns
                self._importer.import_all(request.modules)
                self._learn()
            gc.freeze()  # or each child's first collection would copy every page
            with contextlib.suppress(OSError):
                self._link.send(self._importer.record)
        linux.end_after(_SECONDS_TO_EXIT)  # an import may have left a thread that never ends
        python_internals.run_exit_handlers()
        os._exit(0)

    def _next_request(self) -> ImportRequest | LoadRequest | ForkRequest | None:
        """Return None once the parent says so or has died. A child that it has forked may keep the link open."""
        with contextlib.suppress(EOFError, OSError):
            while os.getppid() == self._parent:
                if self._link.poll(0.25):
                    return running_child.receive_object(self._link)
                self._learn()
        return None

    def _learn(self) -> None:
        if self._learns:
            self._late_imports.catch_up(self._importer)

    def _obstacle_after_import(self) -> str | None:
        return _running() or ("leaves a file or socket open" if linux.files_and_sockets() - self._own_files else None)

    def _load(self, load: Callable[[], None]) -> None:
        self._has_loaded = True
        self._importer.finish()
        with mp_internals.bootstrapping():
            self._importer.load(load, self._obstacle_after_load)

    def _obstacle_after_load(self) -> str | None:
        process.stop_thread_pools()
        targets = linux.descriptor_targets()
        self._descriptors = {number for number, _ in targets.items() - self._own_descriptors.items() if number > 2}
        if unfit := linux.unfit_for_fork(self._descriptors):
            return f"leaves {targets[min(unfit)]} open"
        if any(map(linux.appends, self._descriptors)):
            self._files += _open_files()
        _flush(self._files)
        return _running()

    def _fork(self, request: ForkRequest) -> None:
        """Fork idle children. One that is to be a server returns from here too."""
        if request.role is Role.RANK and not self._has_forked:  # later, it would copy what children share
            linux.use_huge_pages()
        self._has_forked = True
        if middle := os.fork():
            with request.reply, contextlib.suppress(ChildProcessError):  # the program may ignore SIGCHLD
                os.close(request.tracker.fd)
                os.waitpid(middle, 0)
            return
        self._link.close()
        python_internals.disown_finalizers()
        if self._has_loaded:  # as under fork, the project's exit handlers are for the process that imported it
            mp_internals.forget_exit_handlers()
        self._link = _fork_children(request, 0 if self._importer.record.unfit else request.children)
        self._importer.generators.reseed()
        linux.separate_positions(self._descriptors)
        mp_internals.use_tracker(request.tracker.fd)
        if self._learns and request.role is Role.RANK:
            self._late_imports.report_from_now_on(self._importer.packages)
        else:
            self._late_imports.close()
        if request.role is not Role.SERVER:
            self._run_child(request.role)
        self._learns = False
        self._own_descriptors = {n: to for n, to in linux.descriptor_targets().items() if n not in self._descriptors}
        self._link.poll(None)  # by the first request, the parent has adopted this process

    def _run_child(self, role: Role) -> NoReturn:
        linux.block_interrupts(False)
        # The link stays open, so that each side learns of the other's end.
        load = functools.partial(idle.wait_for_process, self._link, self._importer)
        code = mp_internals.run_as_spawned_child(load, os.dup(self._link.fileno()))
        running = {finding.kind for finding in process.runtimes()} if role is Role.RANK else set()
        if role is Role.RANK and (code or "accelerator" in running):  # much may be left to the libraries' finalizers
            sys.exit(code)
        self._exit_quickly(code, "process-group" in running)

    def _exit_quickly(self, code: int, has_group: bool) -> NoReturn:
        """Finalize this child's own objects, but not the server's, which would take ten times as long as its start."""
        try:
            python_internals.run_exit_handlers()
            # In a cycle, a file might be closed before the buffer above it, or before a `__del__` has written to it.
            files = _open_files()
            mp_internals.drop_current_call()
            vars(rank).pop("current", None)
            torch_internals.drop_worker_info()
            for name in [*(sys.modules.keys() - self._importer.modules), "__main__"]:
                sys.modules.pop(name, None)
            if has_group:  # a FileStore, for one, removes its file
                with contextlib.suppress(Exception):  # an exit handler may have done this
                    sys.modules["torch.distributed"].destroy_process_group()
            gc.collect()
            child.close_own_files()
            del files
            _flush(self._files)
            linux.flush_native_output()
        finally:
            os._exit(code & 0xFF)


def _running() -> str | None:
    blockers = process.blockers(asked_for=True)
    return f"leaves {blockers[0].path}, which rules out fork" if blockers else None


def _open_files() -> list[Any]:
    """Return the file objects that were made since the last `gc.freeze`."""
    return [obj for obj in gc.get_objects() if issubclass(type(obj), _NATIVE_FILE)]


def _flush(files: list[Any]) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # it may be closed
            file.flush()


def _fork_children(request: ForkRequest, count: int) -> Connection:
    """Run the middle process. This returns only in the children, with each one's link to the parent."""
    children: list[tuple[int, Connection]] = []
    with contextlib.suppress(EOFError, OSError):
        for _ in range(count):
            parents_end, own_end = multiprocessing.Pipe()
            if (pid := os.fork()) == 0:
                for unwanted in (request.reply, parents_end, *(link for _, link in children)):
                    unwanted.close()
                return own_end
            own_end.close()
            children.append((pid, parents_end))
        running_child.send(request.reply, children)  # the parent takes the links once it is ready to adopt
    os._exit(0)
