"""The platform layer for Linux and macOS."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection, reduction, resource_tracker
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import psutil

HAS_FORK = True
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
SHARED_MEMORY_FOLDER: str | None = "/dev/shm" if os.path.isdir("/dev/shm") else None
# Types that must be pickled once for each child. Here, one pickle can carry a descriptor to any number of them.
PICKLED_PER_CHILD: tuple[type, ...] = ()
# Options for `subprocess.Popen` that put a process out of reach of the signals that end the job.
DETACHED: dict[str, Any] = {"start_new_session": True}

# Schedulers use SIGUSR1 and SIGUSR2. SIGURG is ignored by default.
_STATUS_SIGNAL = signal.SIGURG
_PR_SET_PDEATHSIG = 1
_RLIMIT_LOCKS = 10
# Ranks put their sockets in the status folder, and a socket's whole path may have only about 104 characters.
_LONGEST_TEMP_FOLDER = 60


# --- Exit codes ---

TERMINATED, KILLED = -signal.SIGTERM, -signal.SIGKILL


def exit_code_for(number: int) -> int:
    """Return the exit code that a parent sees after `sys.exit(number)`."""
    return number % 256


def signal_name(exit_code: int) -> str | None:
    """Return the name of the signal that ended a process, or None if the process exited."""
    if exit_code >= 0:
        return None
    return next((known.name for known in signal.Signals if known == -exit_code), f"<Unknown signal {-exit_code}>")


def is_crash(exit_code: int) -> bool:
    return -exit_code in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


def memory_kills() -> int | None:
    """Count the processes that the kernel has killed for memory, in this container or else on this machine."""
    for counters in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(counters).read_text(), re.MULTILINE):
                return int(found[1])
    return None


# --- Finding and stopping processes ---


def is_alive(process: psutil.Process | int) -> bool:
    import psutil

    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        # The status is that of the main thread, which is a zombie while the other threads are still ending.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def request_status(process: psutil.Process) -> None:
    """Make a rank call the function that it gave to `RankSignals`."""
    process.send_signal(_STATUS_SIGNAL)


def interrupt(process: psutil.Process) -> None:
    process.send_signal(signal.SIGINT)


def terminate(process: psutil.Process) -> None:
    process.terminate()
    process.resume()  # a suspended process does not act on SIGTERM


def kill(process: psutil.Process) -> None:
    process.kill()


def wait_for_any(objects: list[Any], seconds: float) -> list[Any]:
    """Wait until a pipe or a process's sentinel is ready, and return those that are."""
    return connection.wait(objects, seconds)


class LaunchTag:
    """Identifies the descendants of a launch's ranks, even after they have been orphaned.

    Linux ignores RLIMIT_LOCKS, yet the limit passes through fork, exec and setsid, and another process can read it.
    Where it can't be set, as under gVisor or on macOS, an open file passes through fork and a variable through exec.
    A process group would do as well, but would cut the ranks off from Ctrl-C and Ctrl-Z.
    """

    def __init__(self, folder: str, since: float) -> None:
        self._since = since - 2  # a process's creation time is only accurate to a second
        self._file = os.path.join(os.path.realpath(folder), "tag")
        self._number = 1 << 61 | int.from_bytes(hashlib.sha256(os.fsencode(folder)).digest()[:7], "little")
        self._variable = f"_SPAWNSAFE_LAUNCH_{self._number}"

    def set_here(self) -> None:
        """Tag this process, and so all that it starts."""
        if hasattr(resource, "prlimit"):
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(_RLIMIT_LOCKS, (self._number, resource.getrlimit(_RLIMIT_LOCKS)[1]))
                return
        os.environ[self._variable] = "1"
        os.open(self._file, os.O_RDONLY | os.O_CREAT, 0o600)

    def start_program(self, command: list[str], environment: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
        """Start another program with the tag."""
        return subprocess.Popen(command, env={**environment, self._variable: "1"}, preexec_fn=self.set_here, **options)

    def pids(self) -> Iterator[int]:
        import psutil

        limit_was_refused = os.path.exists(self._file)
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if limit_was_refused:
                    process = psutil.Process(pid)
                    if process.create_time() >= self._since and self._has_variable_or_file(process):
                        yield pid
                elif hasattr(resource, "prlimit") and resource.prlimit(pid, _RLIMIT_LOCKS)[0] == self._number:
                    yield pid

    def _has_variable_or_file(self, process: psutil.Process) -> bool:
        return self._variable in process.environ() or any(file.path == self._file for file in process.open_files())

    def close(self) -> None:
        """Leave the tagged processes to themselves."""


# --- Signals in a rank ---


class RankSignals:
    """Answers the parent's status requests, and interrupts the rank when the parent dies.

    torch asks Linux for SIGINT when the parent dies. Linux also sends it when only the starting *thread* ends, which
    cuts the rank short. We ask for the status signal instead, and then look whether the parent is really gone.
    """

    def __init__(self, answer: Callable[[BaseException | None], None], parent: int) -> None:
        """`answer` gets the exception that the rank is handling."""
        self._answer, self._parent = answer, parent
        self._pid, self._started_by = os.getpid(), os.getppid()
        self._was_interrupted = False
        self._interrupt_handler: Any = None
        handler = signal.getsignal(_STATUS_SIGNAL)
        if not callable(handler) or isinstance(getattr(handler, "__self__", None), RankSignals):
            signal.signal(_STATUS_SIGNAL, self._on_signal)
        self._watch_parent()

    def before_torch_wrapper(self) -> None:
        """Ignore SIGINT for the moment in which torch's own request is in force."""
        if signal.getsignal(signal.SIGINT) is not None:
            self._interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)

    def inside_torch_wrapper(self) -> None:
        """Replace torch's request with ours."""
        self._watch_parent()
        if self._interrupt_handler is not None:
            signal.signal(signal.SIGINT, self._interrupt_handler)
        if os.getppid() != self._started_by:
            self._on_signal()

    def exit_on_interrupt(self) -> None:
        """Make Ctrl-C end the process, and not raise KeyboardInterrupt in the main thread."""
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def parent_is_gone(self) -> bool:
        if os.getppid() == self._parent:
            return False
        return self._started_by == self._parent or not is_alive(self._parent)  # a server may have started this rank

    def _watch_parent(self) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_STATUS_SIGNAL))

    def _on_signal(self, *_: object) -> None:
        error = sys.exc_info()[1]
        self._answer(error)
        signal.siginterrupt(signal.SIGINT, True)  # faulthandler undoes this each time that it passes Ctrl-C on
        self._was_interrupted |= isinstance(error, KeyboardInterrupt)
        if not self._was_interrupted and os.getpid() == self._pid and self.parent_is_gone():
            self._was_interrupted = True
            signal.raise_signal(signal.SIGINT)


# --- Signals in the parent ---

# Unlike `signal.getsignal`, this sees a handler that native code has set, as `faulthandler.register` does.
_handler_in_force = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_terminated_pid: int | None = None  # a process id, because a forked child inherits this


def termination_is_pending() -> bool:
    """True if SIGTERM has arrived and this is the main thread.

    Other threads must get False, or their wait would return and the launch would look successful.
    """
    return _terminated_pid == os.getpid() and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def termination_deferred(last_words: Callable[[], None] | None = None) -> Iterator[None]:
    """Put off a SIGTERM that nobody handles until the block ends. A second one takes effect at once.

    This lets the parent stop its ranks first: in a container, the parent's end kills every process.
    With `last_words`, the signal calls that function and ends the block.
    """
    global _terminated_pid
    if threading.current_thread() is not threading.main_thread() or _handler_in_force(signal.SIGTERM):
        yield
        return
    pid = os.getpid()

    def record(*_: object) -> None:
        global _terminated_pid
        _terminated_pid = pid
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:  # another thread has forked
            signal.raise_signal(signal.SIGTERM)
        if last_words is not None:
            signal.signal(signal.SIGCHLD, lambda *_: None)  # torch's handler raises if the workers were signalled too
            last_words()
            raise SystemExit

    signal.signal(signal.SIGTERM, record)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is record:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if termination_is_pending():
            signal.raise_signal(signal.SIGTERM)
            _terminated_pid = None
            raise SystemExit(128 + signal.SIGTERM)  # process 1 is immune to the signal


def raise_on_exit_signals() -> None:
    """Turn the signals that end a command into SystemExit, so that its `finally` blocks run."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, leave)


def exec_program(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Run a program in this process's place, so that signals and the exit code need no passing on."""
    os.execve(command[0], command, environment)


def after_fork_in_child(callback: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=callback)


# --- Files and descriptors ---


class InheritedFile:
    """A descriptor that can be pickled while a process starts. `fd` is valid on both sides."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_file, (reduction.DupFd(self.fd),)


def _receive_file(duplicate: Any) -> InheritedFile:
    return InheritedFile(duplicate.detach())


def anonymous_file() -> IO[bytes]:
    """Open a file that has no name, and is gone when the last process closes it."""
    # A memfd takes no room in /dev/shm or on disk. Not every system, or every sandbox, has one.
    with contextlib.suppress(AttributeError, OSError):
        return open(os.memfd_create("spawnsafe"), "w+b")
    return tempfile.TemporaryFile()


def set_append_mode(fd: int, path: str) -> None:
    """Make each write to an open file go to its end."""
    fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_APPEND)


def temp_folders() -> list[str]:
    """List the places for a launch's status folder, best first."""
    folders = [tempfile.gettempdir(), "/tmp", SHARED_MEMORY_FOLDER or "/var/tmp"]
    return sorted(folders, key=lambda folder: len(os.fsencode(folder)) > _LONGEST_TEMP_FOLDER)


def remove_folder(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def descriptor_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def open_descriptors() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except FileNotFoundError:  # on Linux, /dev/fd leads into /proc
        return 0
    except OSError:  # not even one descriptor is free to list them with
        return descriptor_limit()


def start_resource_tracker() -> None:
    resource_tracker.ensure_running()


def remove_shared_files(semaphore_prefix: str, pids: set[int], parent_is_alive: bool) -> None:
    """Remove the semaphores and half-made shared tensors of processes that were killed."""
    if SHARED_MEMORY_FOLDER is None:
        return
    if not parent_is_alive:
        time.sleep(0.3)  # multiprocessing's tracker removes semaphores now, and complains if it finds one gone
    for semaphore in Path(SHARED_MEMORY_FOLDER).glob(f"sem.{semaphore_prefix[1:]}-*"):
        with contextlib.suppress(OSError):
            semaphore.unlink()
        if parent_is_alive:  # or the tracker would warn of a leak at exit
            name = f"/{semaphore.name.removeprefix('sem.')}"
            resource_tracker.register(name, "semaphore")  # the tracker complains about a name that it doesn't know
            resource_tracker.unregister(name, "semaphore")
    for block in Path(SHARED_MEMORY_FOLDER).glob("torch_*_*"):
        with contextlib.suppress(OSError, ValueError):
            if int(block.name.split("_")[1]) in pids and _is_half_made(block):
                block.unlink()


def _is_half_made(block: Path) -> bool:
    """True if a block is all zeros. torch unlinks a block before it writes, or else starts it with a user count."""
    with block.open("rb") as file:
        return not any(file.read(64))
