"""The platform layer for Windows. posix.py defines the same names, and says what each is for."""

from __future__ import annotations

import contextlib
import ctypes
import msvcrt
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection, context, synchronize
from typing import IO, TYPE_CHECKING, Any, NoReturn

from spawnsafe._platform import kernel32

if TYPE_CHECKING:
    import psutil

assert sys.platform == "win32"

HAS_FORK = False
LOOPBACK_INTERFACE = "Loopback Pseudo-Interface 1"
SHARED_MEMORY_FOLDER: str | None = None
# Windows duplicates a handle for one process at a time.
PICKLED_PER_CHILD: tuple[type, ...] = (
    synchronize.SemLock,
    connection.PipeConnection,
    connection.Connection,
    socket.socket,
)
# A hidden console of its own. With none at all, the interpreter that a venv's python.exe starts would open a window.
DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NO_WINDOW}

_CREATE_SUSPENDED = 0x4
_MOST_WAITED_FOR = 60


# --- Exit codes ---

# multiprocessing reports this exit code as -SIGTERM. No process ends as KILLED: the first request is always enough.
_TERMINATE = 0x10000
TERMINATED, KILLED = -signal.SIGTERM, -9
_ABORT, _FIRST_SYSTEM_ERROR = 3, 0xC0000000


def exit_code_for(number: int) -> int:
    return number % 2**32


def signal_name(exit_code: int) -> str | None:
    return "SIGTERM" if exit_code == TERMINATED else None


def is_crash(exit_code: int) -> bool:
    return exit_code == _ABORT or exit_code >= _FIRST_SYSTEM_ERROR


def memory_kills() -> int | None:
    return None


# --- Finding and stopping processes ---


def is_alive(process: psutil.Process | int) -> bool:
    import psutil

    return psutil.pid_exists(process) if isinstance(process, int) else process.is_running() and is_alive(process.pid)


def request_status(process: psutil.Process) -> None:
    kernel32.request("status", process.pid)


def interrupt(process: psutil.Process) -> None:
    kernel32.request("interrupt", process.pid)


def terminate(process: psutil.Process) -> None:
    with contextlib.suppress(OSError):  # the process has just ended
        os.kill(process.pid, _TERMINATE)  # here the number is the exit code


kill = terminate


def wait_for_any(objects: list[Any], seconds: float) -> list[Any]:
    """Wait for as many of the objects as one wait can take. The caller's next poll sees the others."""
    return connection.wait(objects[:_MOST_WAITED_FOR], seconds)


class LaunchTag:
    """A Job Object that holds a launch's ranks and their descendants. Windows ends them all if the parent dies."""

    def __init__(self, folder: str, since: float) -> None:
        self._name = f"Local\\{os.path.basename(folder)}"
        # Without BREAKAWAY_OK, a rank could no longer start a process that asks to be outside any job.
        self._job = kernel32.JobObject(self._name, kernel32.KILL_ON_CLOSE | kernel32.BREAKAWAY_OK)

    def __getstate__(self) -> dict[str, Any]:
        return {"_name": self._name}

    def set_here(self) -> None:
        with contextlib.suppress(OSError):  # the parent has died, and the rank will leave without entering `fn`
            kernel32.add_to_job(self._name, os.getpid())

    def start_program(self, command: list[str], environment: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
        return _start_in_job(self._job, command, env=environment, **options)

    def pids(self) -> Iterator[int]:
        return iter(self._job.pids())

    def close(self) -> None:
        self._job.set_flags(kernel32.BREAKAWAY_OK)
        self._job.close()


def _start_in_job(job: kernel32.JobObject, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    import psutil

    program = subprocess.Popen(command, creationflags=_CREATE_SUSPENDED, **options)
    try:
        job.add(program.pid)
    finally:
        psutil.Process(program.pid).resume()
    return program


# --- Signals in a rank ---


class RankSignals:
    def __init__(self, answer: Callable[[BaseException | None], None], parent: int) -> None:
        def answer_status() -> None:
            handled: Any = sys._current_exceptions().get(main_thread)
            answer(handled[1] if type(handled) is tuple else handled)  # a tuple before Python 3.12

        self._parent, main_thread = parent, threading.get_ident()
        kernel32.answer_requests("status", answer_status)
        kernel32.answer_requests("interrupt", lambda: signal.raise_signal(signal.SIGINT))

    def before_torch_wrapper(self) -> None:
        """Do nothing: torch asks for no signal here."""

    def inside_torch_wrapper(self) -> None:
        """Do nothing: torch asks for no signal here."""

    def exit_on_interrupt(self) -> None:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def parent_is_gone(self) -> bool:
        return not is_alive(self._parent)


# --- Signals in the parent ---


def termination_is_pending() -> bool:
    return False


@contextlib.contextmanager
def termination_deferred(last_words: Callable[[], None] | None = None) -> Iterator[None]:
    """Do nothing: a process that is terminated gets no warning, and its Job Object ends the ranks."""
    yield


def raise_on_exit_signals() -> None:
    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, leave)


def exec_program(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Run a program and exit with its exit code. Windows's own exec would return to the shell at once."""
    for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends these to the program as well
        signal.signal(number, lambda *_: None)
    job = kernel32.JobObject(None, kernel32.KILL_ON_CLOSE | kernel32.SILENT_BREAKAWAY_OK)  # it holds the program alone
    raise SystemExit(ctypes.c_int32(_start_in_job(job, command, env=environment).wait()).value)


def after_fork_in_child(callback: Callable[[], object]) -> None:
    """Do nothing: there is no fork."""


# --- Files and descriptors ---


class InheritedFile:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        popen: Any = context.get_spawning_popen()
        return _receive_file, (popen.duplicate_for_child(msvcrt.get_osfhandle(self.fd)),)


def _receive_file(handle: int) -> InheritedFile:
    return InheritedFile(msvcrt.open_osfhandle(handle, os.O_NOINHERIT))


def anonymous_file() -> IO[bytes]:
    """Open a file that Windows keeps in memory if it can, and removes when the last process closes it."""
    path = os.path.join(tempfile.gettempdir(), f"spawnsafe-{os.urandom(12).hex()}")
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags | os.O_TEMPORARY | os.O_SHORT_LIVED))


def set_append_mode(fd: int, path: str) -> None:
    """Make each write to an open file go to its end."""
    with open(path, "ab", buffering=0) as appending:
        os.dup2(appending.fileno(), fd, inheritable=False)


def temp_folders() -> list[str]:
    return [tempfile.gettempdir()]


def remove_folder(folder: str) -> None:
    """Remove a folder. A process that has just been ended keeps its files open for a moment, so try for a second."""
    for _ in range(20):
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            break
        time.sleep(0.05)


def descriptor_limit() -> int:
    """Return no limit: shared tensors and pipes take handles, of which a process may have millions."""
    return sys.maxsize


def open_descriptors() -> int:
    return 0


def start_resource_tracker() -> None:
    """Do nothing: Windows frees semaphores and shared memory with their last handle."""


def remove_shared_files(semaphore_prefix: str, pids: set[int], parent_is_alive: bool) -> None:
    """Do nothing: Windows frees semaphores and shared memory with their last handle."""
