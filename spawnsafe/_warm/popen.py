"""A rank that the helper has forked, in the shape that multiprocessing expects of a child."""

from __future__ import annotations

import io
import os
import threading
import time
from collections.abc import Callable
from multiprocessing import connection, popen_fork, reduction, resource_tracker, spawn, util
from typing import Any

import psutil

from spawnsafe._ipc.protocol import LOST_EXIT_CODE
from spawnsafe._platform import system
from spawnsafe._upstream import mp_internals
from spawnsafe._warm import server


class WarmPopen(popen_fork.Popen):
    """The helper reaps the rank, and passes on its exit code."""

    DupFd = server.InheritedDescriptor

    def __init__(self, fork: Callable[[list[int]], int], done_file: str, process: Any) -> None:
        self._fork, self._done_file = fork, done_file
        self._passed: list[int] = []
        self._polling = threading.Lock()
        super().__init__(process)

    def duplicate_for_child(self, fd: int) -> int:
        self._passed.append(fd)
        return len(self._passed) - 1

    def _launch(self, process: Any) -> None:
        data = io.BytesIO()
        with mp_internals.spawning(self):
            reduction.dump(spawn.get_preparation_data(process.name), data)
            reduction.dump(process, data)
        self.sentinel, status = os.pipe()
        reading, writing = os.pipe()
        self.finalizer = util.Finalize(self, util.close_fds, (self.sentinel, writing))  # type: ignore[attr-defined]
        try:
            self.pid = self._fork([status, reading, resource_tracker.getfd(), 0, 1, 2, *self._passed])  # type: ignore[list-item]
        finally:
            os.close(status)
            os.close(reading)
        self._rank = psutil.Process(self.pid)
        with open(writing, "wb", closefd=False) as pipe:
            pipe.write(data.getbuffer())

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        while True:
            with self._polling:
                if self.returncode is None and connection.wait([self.sentinel], 0):
                    self.returncode = self._exit_code()
            if self.returncode is not None or flag == os.WNOHANG:
                return self.returncode
            if connection.wait([self.sentinel]):
                time.sleep(0.002)

    def _exit_code(self) -> int | None:
        if code := os.read(self.sentinel, 16):
            return int(code)
        # The helper has died. Its ranks work on, and all that can be known is whether they finished.
        if system.is_alive(self._rank):
            return None
        return 0 if os.path.exists(self._done_file) else LOST_EXIT_CODE
