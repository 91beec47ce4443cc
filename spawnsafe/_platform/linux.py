"""What the fork gate and warm starts need from Linux: native threads, descriptors, memory and signal handlers."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import socket
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

# By controller, for cgroup v2 and v1: the folder, the file with the limit, and what can't be reclaimed.
_CGROUP_LAYOUTS = {
    "": ("", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_OMP_PAUSE_SOFT, _MADV_COLLAPSE = 1, 25
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37


def loaded_libraries(pattern: str) -> set[str]:
    """Return the loaded libraries whose file name starts with the pattern."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    files = {line[line.index("/") :] for line in lines if ".so" in line and "/" in line}
    return {file for file in files if re.match(pattern, os.path.basename(file))}


def pause_openmp() -> list[str]:
    """End this thread's OpenMP pools; they come back when next needed. Return the runtimes that would not."""
    stubborn = loaded_libraries(r"libi?omp\d*[-.]")
    for library in loaded_libraries(r"libgomp[-.]"):
        try:
            paused = ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_SOFT) == 0
        except (OSError, AttributeError):
            paused = False
        if not paused:
            stubborn.add(library)
    return sorted(stubborn)


def drop_fork_aware_pools() -> None:
    """OpenBLAS and its like end their threads at any fork, so make one whose child does nothing."""
    libc = ctypes.PyDLL(None)  # keeps the GIL, and runs none of Python's fork hooks
    fork, leave = libc.fork, libc["_exit"]
    pid = fork()
    if pid == 0:
        leave(0)
    if pid > 0:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program may reap children itself
            # If another thread had asked for the GIL, the child is waiting for ever to hand it over.
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def use_huge_pages() -> None:
    """Move the heap into huge pages, which halves the time of a fork and of its exit. Linux before 6.1 declines."""
    private_memory = r"^(\w+)-(\w+) rw-p \S+ \S+ 0 +(?:\[heap\])?$"
    for bounds in re.findall(private_memory, Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE):
        start, stop = (int(bound, 16) for bound in bounds)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_COLLAPSE)


def flush_native_output() -> None:
    ctypes.CDLL(None).fflush(None)


def cgroup_free_memory(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the least memory that is left in this process's control group or any above it."""
    free = sys.maxsize
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, own = line.split(":", 2)
        if controller not in _CGROUP_LAYOUTS:
            continue
        folder, limit, counters = _CGROUP_LAYOUTS[controller]
        for level in (Path(own), *Path(own).parents):
            group = root / folder / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # not visible from here, or no limit
                used = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                free = min(free, int((group / limit).read_text()) - sum(int(used[name]) for name in counters))
    return free


def has_proc() -> bool:
    return sys.platform == "linux" and os.path.isdir("/proc/self/task")


def thread_names() -> dict[int, str]:
    """Return the name of each of this process's threads, native ones included, by its id."""
    names = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has just ended
            names[int(task.name)] = (task / "comm").read_text(errors="replace").strip()
    return names


def descriptor_targets() -> dict[int, str]:
    """Return what each of this process's descriptors is open on."""
    targets = {}
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the descriptor that listed the folder
            targets[number] = os.readlink(f"/proc/self/fd/{number}")
    return targets


def is_local_client(descriptor: int) -> bool:
    """True for a Unix socket whose peer has a name, as a database server's does."""
    # Through libc, since wrapping the descriptor in a socket object may change whether it blocks.
    family, length = (ctypes.c_ushort * 64)(), ctypes.c_uint(128)
    connected = ctypes.CDLL(None).getpeername(descriptor, family, ctypes.byref(length)) == 0
    return connected and family[0] == socket.AF_UNIX and length.value > ctypes.sizeof(ctypes.c_ushort)


def reset_signal_handlers() -> None:
    """Give a forked child the signal handlers of a new interpreter."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def files_and_sockets() -> set[int]:
    """Return the descriptors whose position or connection forked children would share."""
    found = set()
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the descriptor that listed the folder
            if stat.S_IFMT(os.fstat(number).st_mode) in (stat.S_IFREG, stat.S_IFSOCK):
                found.add(number)
    return found


def unfit_for_fork(descriptors: set[int]) -> set[int]:
    """Return those that forked children can't use side by side: pipes, sockets, and files that are locked or written.

    Appending does no harm, nor does a file that is mapped. One that is only read needs `separate_positions`.
    """
    mapped = {int(line.split()[4]) for line in Path("/proc/self/maps").read_bytes().splitlines()}

    def is_fit(number: int) -> bool:
        status = os.fstat(number)
        if not stat.S_ISREG(status.st_mode):
            return stat.S_ISCHR(status.st_mode)
        if b"lock:" in Path(f"/proc/self/fdinfo/{number}").read_bytes():
            return False
        if _is_read_only_file(number):
            return os.access(f"/proc/self/fd/{number}", os.R_OK)
        return appends(number) or status.st_ino in mapped

    return {number for number in descriptors if not is_fit(number)}


def separate_positions(descriptors: set[int]) -> None:
    """Give a forked child its own position in each file that is open for reading."""
    for number in filter(_is_read_only_file, descriptors):
        own = os.open(f"/proc/self/fd/{number}", _flags(number) & ~os.O_NOFOLLOW)
        os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, number, inheritable=False)
        os.close(own)


def appends(descriptor: int) -> bool:
    return bool(_flags(descriptor) & os.O_APPEND)


def _is_read_only_file(descriptor: int) -> bool:
    return not _flags(descriptor) & (os.O_WRONLY | os.O_RDWR) and stat.S_ISREG(os.fstat(descriptor).st_mode)


def _flags(descriptor: int) -> int:
    import fcntl

    return fcntl.fcntl(descriptor, fcntl.F_GETFL)


def end_after(seconds: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)


def is_child(pid: int) -> bool:
    """Whether this process can wait for that one, which may have ended."""
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def block_interrupts(blocked: bool) -> None:
    """Hold back Ctrl-C, or let it through again. A forked child does not get one that its parent has held back."""
    signal.pthread_sigmask(signal.SIG_BLOCK if blocked else signal.SIG_UNBLOCK, [signal.SIGINT])


def can_adopt_orphans() -> bool:
    return has_proc() and ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(ctypes.c_int())) == 0


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Make this process the parent of each descendant whose own parent ends during the block."""
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before))
    try:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(before.value))
