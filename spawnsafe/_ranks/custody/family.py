"""The processes of one launch, descendants included, and how they are stopped."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable

import psutil

from spawnsafe._ranks.custody import inquiry
from spawnsafe._ranks.custody.mark import is_worn_by

# After an interrupt, ranks that got the same signal have this long to act on it before they are sent one.
_HEAD_START = 2.0
_DESCENDANTS_GRACE = 2.0
# These end by themselves, once they have removed what the others leave behind.
_CLEANERS = ("torch_shm_manager", "multiprocessing.resource_tracker", os.path.join("custody", "janitor.py"))


def stop(ranks: list[psutil.Process], mark: int, grace_period: float, inquire_at: str | None = None) -> set[int]:
    """Return the ids of the processes. After an interrupt, `inquire_at` is the folder where the ranks answer.

    Ranks go first, because one that sees its DataLoader workers die raises an error of its own.
    """
    descendants = _descendants(ranks, mark)
    try:
        heedless = ranks
        if inquire_at is not None:
            heedless = _heedless(heedless, inquire_at, min(grace_period, _HEAD_START))
            send(heedless, signal.SIGINT)
            heedless = _heedless(heedless, inquire_at, min(grace_period, _HEAD_START / 2))
        send(heedless, signal.SIGTERM)
        send(ranks, signal.SIGCONT)  # a suspended process does not act on the others
        _wait(ranks, grace_period)
        descendants |= _descendants(ranks, mark)
        send(ranks, signal.SIGKILL)
        send(descendants, signal.SIGTERM)
        _wait(descendants, min(grace_period, _DESCENDANTS_GRACE))
    finally:  # a second Ctrl-C skips the waiting, not the killing
        left = {*ranks, *descendants}
        for _ in range(5):  # again, for whatever was forked meanwhile
            send(left, signal.SIGKILL)
            _wait(left, _DESCENDANTS_GRACE)
            if not (left := _descendants([], mark)):
                break
    return {process.pid for process in (*ranks, *descendants)}


def _heedless(ranks: list[psutil.Process], folder: str, seconds: float) -> list[psutil.Process]:
    """The ranks that, within this time, neither end nor say that they are handling a KeyboardInterrupt."""
    deadline = time.monotonic() + seconds
    while ranks and time.monotonic() < deadline:
        send(ranks, inquiry.SIGNAL)
        _wait(ranks, 0.1)
        ranks = [rank for rank in ranks if is_alive(rank) and not inquiry.is_tidying_up(folder, rank.pid)]
    return ranks


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _descendants(ranks: list[psutil.Process], mark: int) -> set[psutil.Process]:
    found = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            if is_worn_by(pid, mark):
                found.add(psutil.Process(pid))
    for rank in filter(is_alive, ranks):
        with contextlib.suppress(psutil.Error):
            found.update(rank.children(recursive=True))
    return {process for process in found.difference(ranks) if is_alive(process) and not _is_cleaner(process)}


def _is_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline()[:8] for name in _CLEANERS)
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in filter(is_alive, processes):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)  # psutil first checks that the id has not been reused


def _wait(processes: Iterable[psutil.Process], seconds: float) -> None:
    # Not psutil.wait_procs, which would take the exit codes from multiprocessing.
    deadline, pause = time.monotonic() + seconds, 0.002
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(pause := min(pause * 1.5, 0.05))
