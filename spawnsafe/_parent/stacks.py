"""Says where a launch's ranks or a DataLoader's workers were, when it is interrupted, terminated or timed out."""

from __future__ import annotations

import atexit
import contextlib
import sys
import weakref
from collections.abc import Callable
from multiprocessing import util
from pathlib import Path
from typing import IO, Any

from spawnsafe import _rebuild
from spawnsafe._ipc import stack_file
from spawnsafe._ipc.protocol import Status
from spawnsafe._parent.monitor import Monitor
from spawnsafe._pickling.converter import Call
from spawnsafe._platform import stack_dumps, system
from spawnsafe._report import stacks
from spawnsafe._upstream import loader_internals

# A dump that is no older than this was written as the signal that the parent is acting on arrived.
_SAME_SIGNAL = 2.0
# A DataLoader handles SIGTERM once it has waited this long, so that a batch that is ready costs no system call.
_SHORT_WAIT = 0.01
_MESSAGE = "\nspawnsafe: {}. This is where each process was:\n\n{}"


def of_launch(monitor: Monitor) -> str:
    status = monitor.status
    ranks = {f"rank {index}": status.path(Status.STACK, index) for index in range(len(monitor.popens))}
    with contextlib.ExitStack() as stack:
        files = stack_file.opened([*ranks.values(), *Path(status.workers_folder).glob("*")], stack)
        dumps = stack_file.collect(files, _SAME_SIGNAL)
    # A rank that is still starting may have no file yet.
    alive = [name for name, popen in zip(ranks, monitor.popens, strict=True) if system.is_alive(popen.pid)]
    dumps += [(name, "") for name in alive if name not in dict(dumps)]
    ended = [name for name in ranks if name not in dict(dumps)]
    return stacks.grouped(dumps) + (f"\n\nAlready ended: {', '.join(ended)}." if ended else "")


def add_to_interrupt(error: BaseException, where: str) -> None:
    """Put the stacks in a note, which is printed only if the program lets the KeyboardInterrupt through."""
    vars(error).setdefault("__notes__", []).append(_MESSAGE.format("interrupted", where))
    if sys.version_info < (3, 11):  # its tracebacks don't show notes
        atexit.unregister(_print_notes)
        atexit.register(_print_notes)


def say(event: str, where: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is missing, full or closed
        print(_MESSAGE.format(event, where), file=sys.stderr, flush=True)


def for_child(make_process: Call) -> Call:
    """Extend the call that gives a child its Process, so that the child's stacks can be asked for."""
    iterator = loader_internals.starting_iterator()
    if iterator is None:
        return Call(_rebuild.last, Call(stack_file.start, stack_file.this_process.child(None)), make_process)
    owner = stack_file.this_process.child(len(loader_internals.workers(iterator)))
    wait = _watch(iterator)
    start = Call(stack_file.start_in_loader_worker, owner, None if owner.folder else wait.new_file())
    return Call(stack_file.after_loader_worker_has_loaded, start, make_process)


def _watch(iterator: Any) -> _LoaderWait:
    if loader_internals.WAIT_METHOD not in vars(iterator):
        vars(iterator)[loader_internals.WAIT_METHOD] = _LoaderWait(iterator)
    return vars(iterator)[loader_internals.WAIT_METHOD]


def _watch_forking_loader() -> None:
    """The forked workers of a rank have stack files too."""
    if stack_file.this_process.name and (iterator := loader_internals.starting_iterator()) is not None:
        _watch(iterator)


stack_dumps.before_fork(_watch_forking_loader)


class _LoaderWait:
    """Takes the place of the method in which a DataLoader's iterator waits for its workers."""

    def __init__(self, iterator: Any) -> None:
        self._iterator: Callable[[], Any] = weakref.ref(iterator)  # the workers end when its last reference goes
        self._files: list[IO[bytes]] = []
        util.Finalize(iterator, self._before_exit, exitpriority=0)

    def __call__(self) -> Any:
        iterator = self._iterator()
        try:
            has_come, batch = loader_internals.try_to_get(iterator, _SHORT_WAIT)
            if has_come:
                return batch
            with system.termination_deferred(lambda: say("terminated", self._stacks(_SAME_SIGNAL))):
                return getattr(type(iterator), loader_internals.WAIT_METHOD)(iterator)
        except KeyboardInterrupt as error:
            add_to_interrupt(error, self._stacks(_SAME_SIGNAL))
            raise
        except RuntimeError as error:
            if loader_internals.is_timeout(error):
                error.args = (f"{error}\n\n{self._stacks(0)}",)
            raise

    def new_file(self) -> system.InheritedFile:
        """Make a worker's stack file. It is held here, to be read after the worker has ended."""
        self._files.append(file := system.anonymous_file())
        weakref.finalize(self._iterator(), file.close)
        return system.InheritedFile(file.fileno())

    def _before_exit(self) -> None:
        """At exit, multiprocessing terminates the workers. faulthandler hides from torch that it was the parent."""
        if (iterator := self._iterator()) is not None:
            loader_internals.ignore_ending_workers(iterator)

    def _stacks(self, max_age: float) -> str:
        folder, workers = stack_file.this_process.folder, loader_internals.workers(self._iterator())
        with contextlib.ExitStack() as stack:
            named = stack_file.opened([Path(folder, str(worker.pid)) for worker in workers] if folder else [], stack)
            return stacks.grouped(stack_file.collect(self._files + named, max_age)) or "No worker could be asked."


def _print_notes() -> None:
    if isinstance(error := getattr(sys, "last_value", None), KeyboardInterrupt):
        print(*getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
