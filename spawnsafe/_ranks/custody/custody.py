"""Everything that a launch has started or created, held so that none of it can be left behind."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from multiprocessing import resource_tracker, spawn
from pathlib import Path

import psutil

from spawnsafe._ranks.custody import family, janitor, leftovers, mark
from spawnsafe._ranks.transport.board import Board


class Custody:
    def __init__(self, grace_period: float) -> None:
        resource_tracker.ensure_running()  # before a forked rank starts one of its own
        self.mark = mark.new()
        self.board = Board()
        self._grace_period = grace_period
        self._ranks: list[psutil.Process] = []
        self._stopped: set[int] | None = None
        self._janitor: subprocess.Popen[bytes] | None = None

    def start_janitor(self) -> None:
        if getattr(sys, "frozen", False):  # the executable is the program, and can't run a script
            return
        path = [*map(os.path.abspath, sys.path), Path(__file__).parents[3]]  # an editable install is not on the path
        arguments = [os.getpid(), self.mark, self._grace_period, self.board.folder, *path]
        self._janitor = subprocess.Popen(
            [spawn.get_executable(), "-S", janitor.__file__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # out of reach of the signals that end the job
        )

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error, BrokenPipeError):
            self._ranks.append(rank := psutil.Process(pid))
            if self._janitor is not None and self._janitor.stdin is not None:
                self._janitor.stdin.write(f"{pid} {rank.create_time()}\n".encode())

    def signal_ranks(self, number: int) -> None:
        family.send(self._ranks, number)

    def stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        self._stopped = self._stopped or set()
        grace_period = self._grace_period if grace_period is None else grace_period
        self._stopped |= family.stop(self._ranks, self.mark, grace_period, self.board.folder if interrupted else None)

    def release(self) -> None:
        """After a success, what the ranks started on purpose is left running, with its semaphores."""
        if self._stopped is not None:
            leftovers.remove(self.board.folder, self._stopped, tell_tracker=True)
        else:
            shutil.rmtree(self.board.folder, ignore_errors=True)
        self.board.close()
        if self._janitor is not None:
            with self._janitor:
                self._janitor.kill()
