"""The warm server: a process that has imported the libraries, has done nothing else, and forks idle children.

multiprocessing's fork server can't hand a child the environment or the streams of the moment, takes at most 250
descriptors, listens on a socket, and stays its children's parent. This one talks through a private pair of sockets,
and forks through a short-lived middle process, at whose end the real parent adopts the children. So they are
waited for, signalled and watched exactly as spawned ones are.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from spawnsafe._fork import child, process
from spawnsafe._platform import linux, running_child, system
from spawnsafe._upstream import mp_internals, python_internals, torch_internals
from spawnsafe._warm import idle
from spawnsafe._warm.importer import Importer

_NATIVE_FILE = io.IOBase.__mro__[1]  # much quicker to test for than the abstract class


class ImportRequest(NamedTuple):
    modules: list[str]
    argv: list[str]  # an import may parse it


class ForkRequest(NamedTuple):
    children: int
    reply: Connection  # gets each child's id and link; the server closes it once the children are orphans
    tracker: system.InheritedFile
    for_ranks: bool


def main(descriptor: int, parent: int) -> None:
    linux.block_interrupts(True)  # Ctrl-C is for the parent and its children
    link = Connection(descriptor)
    importer = Importer(functools.partial(_obstacle_to_fork, linux.files_and_sockets()))
    while (request := _next_request(link, parent)) is not None:
        if isinstance(request, ImportRequest):
            sys.argv = request.argv
            record = importer.import_all(request.modules)
            gc.freeze()  # or each child's first collection would copy every page
            with contextlib.suppress(OSError):
                link.send(record)
        elif middle := os.fork():
            with request.reply, contextlib.suppress(ChildProcessError):  # the program may ignore SIGCHLD
                os.close(request.tracker.fd)
                os.waitpid(middle, 0)
        else:
            link.close()
            _run_child(_fork_children(request), request, importer)
    python_internals.run_exit_handlers()
    os._exit(0)


def _obstacle_to_fork(own_descriptors: set[int]) -> str | None:
    if blockers := process.blockers(asked_for=True):
        return f"leaves {blockers[0].path}, which rules out fork"
    return "leaves a file or socket open" if linux.files_and_sockets() - own_descriptors else None


def _next_request(link: Connection, parent: int) -> ImportRequest | ForkRequest | None:
    """Return None once the parent has closed the link or died. A child that it has forked may keep the link open."""
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == parent:
            if link.poll(0.25):
                return running_child.receive_object(link)
    return None


def _fork_children(request: ForkRequest) -> Connection:
    """Run the middle process. This returns only in the children, with each one's link to the parent."""
    python_internals.disown_finalizers()
    children: list[tuple[int, Connection]] = []
    with contextlib.suppress(EOFError, OSError):
        for _ in range(request.children):
            parents_end, own_end = multiprocessing.Pipe()
            if (pid := os.fork()) == 0:
                for unwanted in (request.reply, parents_end, *(link for _, link in children)):
                    unwanted.close()
                return own_end
            own_end.close()
            children.append((pid, parents_end))
        running_child.send(request.reply, children)
        request.reply.recv_bytes()  # the parent is ready to adopt them
    os._exit(0)


def _run_child(link: Connection, request: ForkRequest, importer: Importer) -> NoReturn:
    importer.generators.reseed()
    linux.block_interrupts(False)
    # The link stays open, so that each side learns of the other's end.
    load = functools.partial(idle.wait_for_process, link, importer)
    code = mp_internals.run_as_spawned_child(load, os.dup(link.fileno()), request.tracker.fd)
    if request.for_ranks:
        sys.exit(code)
    _exit_quickly(code, importer.record.modules)


def _exit_quickly(code: int, preloaded: set[str]) -> NoReturn:
    """Finalize this child's own objects, but not the libraries', which would take ten times as long as its start."""
    try:
        python_internals.run_exit_handlers()
        # In a cycle, a file might be closed before the buffer above it, or before a `__del__` has written to it.
        files = [obj for obj in gc.get_objects() if issubclass(type(obj), _NATIVE_FILE)]
        mp_internals.drop_current_call()
        torch_internals.drop_worker_info()
        for name in [*(sys.modules.keys() - preloaded), "__main__"]:
            sys.modules.pop(name, None)
        gc.collect()
        child.close_own_files()
        del files
        linux.flush_native_output()
    finally:
        os._exit(code & 0xFF)
