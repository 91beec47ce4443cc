"""The processes of one launch, descendants included: how they are found, stopped and cleaned up after."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing import spawn
from pathlib import Path

import psutil

from spawnsafe._ipc.protocol import Status
from spawnsafe._ipc.status_dir import multiprocessing_settings, status_path
from spawnsafe._platform import system

# After an interrupt, ranks that got the same signal have this long to act on it before they are sent one.
_HEAD_START = 2.0
_DESCENDANTS_GRACE = 2.0
_WATCHDOG = "import sys; sys.path[0] = sys.argv[1]; import watchdog; watchdog.main(*sys.argv[2:])"
# These processes end by themselves, once they have removed what the others leave behind.
_CLEANERS = ("torch_shm_manager", "multiprocessing.resource_tracker", _WATCHDOG)


class ProcessTree:
    def __init__(self, folder: str, grace_period: float, started: float | None = None) -> None:
        """`folder` is the launch's status folder."""
        self._folder, self._grace_period, self._started = folder, grace_period, started or time.time()
        self.tag = system.LaunchTag(folder, self._started)
        self._ranks: list[psutil.Process] = []
        self._stopped_pids: set[int] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def start_watchdog(self) -> None:
        """Start the process that cleans up if this one is killed. Without it, ranks still notice and stop."""
        if getattr(sys, "frozen", False):  # the executable is the program, and can't run other code
            return
        platform = Path(system.__file__).parent
        path = [*map(os.path.abspath, sys.path), platform.parents[1]]  # an editable install is not on the path
        arguments = [platform, __name__, os.getpid(), self._folder, self._started, self._grace_period, *path]
        with contextlib.suppress(OSError):
            self._watchdog = subprocess.Popen(
                [spawn.get_executable(), "-S", "-c", _WATCHDOG, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                **system.DETACHED,
            )

    def add(self, pid: int, created: float | None = None) -> None:
        """Add a rank. With `created`, a later process that has the same id is not taken for it."""
        with contextlib.suppress(psutil.Error, OSError):
            rank = psutil.Process(pid)
            if created is None or abs(rank.create_time() - created) < 2:
                self._ranks.append(rank)
            if self._watchdog is not None and self._watchdog.stdin is not None:
                self._watchdog.stdin.write(f"{pid} {rank.create_time()}\n".encode())

    def request_status(self) -> None:
        _send(system.request_status, self._ranks)

    def stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        """Stop the ranks, and then their descendants. After an interrupt, ranks first get the chance to act on it.

        Ranks go first, because one that sees its DataLoader workers die raises an error of its own.
        """
        grace_period = self._grace_period if grace_period is None else grace_period
        ranks, descendants = self._ranks, self._descendants()
        try:
            _send(system.terminate, self._interrupt(grace_period) if interrupted else ranks)
            _wait(ranks, grace_period)
            descendants |= self._descendants()
            _send(system.kill, ranks)
            _send(system.terminate, descendants)
            _wait(descendants, min(grace_period, _DESCENDANTS_GRACE))
        finally:  # a second Ctrl-C skips the waiting, not the killing
            left = {*ranks, *descendants}
            self._stopped_pids = {*(self._stopped_pids or ()), *(process.pid for process in left)}
            for _ in range(5):  # again, for whatever was forked meanwhile
                _send(system.kill, left)
                _wait(left, _DESCENDANTS_GRACE)
                if not (left := self._descendants()):
                    break

    def release(self, parent_is_alive: bool = True) -> None:
        """Remove the launch's files. After a success, what the ranks started is left running, with its semaphores."""
        if self._stopped_pids is not None:
            prefix = multiprocessing_settings(self._folder)["semprefix"]
            system.remove_shared_files(prefix, self._stopped_pids, parent_is_alive)
        self.tag.close()
        system.remove_folder(self._folder)
        if self._watchdog is not None:
            with contextlib.suppress(OSError), self._watchdog:
                self._watchdog.kill()

    def _interrupt(self, grace_period: float) -> list[psutil.Process]:
        """Interrupt the ranks that Ctrl-C has not reached. Return those that still don't react."""
        ranks = self._not_reacting(self._ranks, min(grace_period, _HEAD_START))
        _send(system.interrupt, ranks)
        return self._not_reacting(ranks, min(grace_period, _HEAD_START / 2))

    def _not_reacting(self, ranks: list[psutil.Process], seconds: float) -> list[psutil.Process]:
        """Return the ranks that, within this time, neither end nor say that they are handling a KeyboardInterrupt."""
        deadline = time.monotonic() + seconds
        while ranks and time.monotonic() < deadline:
            _send(system.request_status, ranks)
            _wait(ranks, 0.1)
            alive = filter(system.is_alive, ranks)
            ranks = [r for r in alive if not os.path.exists(status_path(self._folder, Status.INTERRUPTED, r.pid))]
        return ranks

    def _descendants(self) -> set[psutil.Process]:
        found = set()
        for pid in self.tag.pids():
            with contextlib.suppress(psutil.Error):
                found.add(psutil.Process(pid))
        for rank in filter(system.is_alive, self._ranks):
            with contextlib.suppress(psutil.Error):
                found.update(rank.children(recursive=True))
        others = filter(system.is_alive, found.difference(self._ranks))
        return {process for process in others if not _is_cleaner(process)}


def clean_up_after_parent(folder: str, started: float, grace_period: float, ranks: list[str]) -> None:
    """In the watchdog: stop a launch whose parent has died. Each line of `ranks` is one that `add` wrote."""
    tree = ProcessTree(folder, grace_period, started)
    for pid, created in map(str.split, ranks):
        tree.add(int(pid), float(created))
    tree.stop(interrupted=True)
    tree.release(parent_is_alive=False)


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline()[:8] for name in _CLEANERS)
    except (psutil.Error, OSError):
        return False


def _send(action: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]) -> None:
    for process in filter(system.is_alive, processes):
        with contextlib.suppress(psutil.Error):
            action(process)  # psutil first checks that the id has not been reused


def _wait(processes: Iterable[psutil.Process], seconds: float) -> None:
    # Not psutil.wait_procs, which would take the exit codes from multiprocessing.
    deadline, pause = time.monotonic() + seconds, 0.002
    while any(map(system.is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(pause := min(pause * 1.5, 0.05))
