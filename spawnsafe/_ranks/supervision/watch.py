"""Which ranks have ended or failed, as of the last look."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

import psutil

from spawnsafe._ranks.supervision import postmortem
from spawnsafe._ranks.transport.board import Board
from spawnsafe._ranks.transport.failure import LOST_EXIT_CODE, Failure, Stage

# A rank's pipe stays open if it has forked, so its death has to be polled for as well.
_POLL = 0.1
_TIME_TO_REAP = 2.0


class Watch:
    def __init__(self, board: Board) -> None:
        self.board = board
        self.popens: list[Any] = []
        self.exit_codes: dict[int, int] = {}
        self._reported: dict[int, Failure] = {}  # by rank
        self._silent: list[Failure] = []  # of processes that ended without a word
        self._closed_pipes: set[int] = set()
        self._last_poll = time.monotonic()

    def running(self) -> list[int]:
        return [index for index in range(len(self.popens)) if index not in self.exit_codes]

    def failures(self) -> list[Failure]:
        """The likeliest cause first."""
        return sorted([*self._reported.values(), *self._silent], key=Failure.precedence)

    def poll(self) -> None:
        last_seen, self._last_poll = self._last_poll, time.monotonic()
        self.board.silence()
        ended = {index: code for index in self.running() if (code := self._exit_code(index)) is not None}
        self.exit_codes.update(ended)
        for rank in self.board.posted("failed") - self._reported.keys():
            self._reported[rank] = self.board.read("failed", rank)
        reported = {failure.process for failure in self._reported.values()}
        loaded = self.board.posted("loaded") | self.board.posted("done")
        for index, code in ended.items():
            if index not in reported and (code or index not in loaded):
                stage = Stage.RUN if index in loaded else Stage.START
                when = postmortem.crash_time(self.board, index, code) or last_seen
                self._silent.append(Failure(index, index, when, stage))
        for failure in self.failures():
            failure.exit_code = self.exit_codes.get(failure.process)

    def _exit_code(self, index: int) -> int | None:
        popen = self.popens[index]
        if popen.poll() is None and not psutil.pid_exists(popen.pid):
            time.sleep(_POLL)  # another thread, or a helper process, may be about to hand the code over
            if popen.poll() is None:  # the program ignores SIGCHLD, or reaps all children itself
                popen.returncode = 0 if index in self.board.posted("done") else LOST_EXIT_CODE
        return popen.returncode

    def doze(self, seconds: float) -> None:
        """Sleep until there may be something new to see."""
        running = self.running()
        pipes = {self.popens[index].sentinel: index for index in running if index not in self._closed_pipes}
        # A pipe closes a moment before its process can be reaped.
        pause = 0.005 if self._closed_pipes.intersection(running) else _POLL
        with contextlib.suppress(OSError, ValueError):  # another thread has ended the launch
            ready = connection.wait([self.board.bell, *pipes], max(0, min(seconds, pause)))
            self._closed_pipes.update(pipes[pipe] for pipe in ready if pipe in pipes)

    def linger(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Keep watching for that long, or until no rank is left."""
        deadline = time.monotonic() + seconds
        while self.running() and not until() and time.monotonic() < deadline:
            self.doze(deadline - time.monotonic())
            self.poll()

    def reap(self) -> None:
        """Collect the exit codes of ranks that were stopped, without counting them as failures."""
        deadline = time.monotonic() + _TIME_TO_REAP
        while self.running() and time.monotonic() < deadline:
            codes = {index: self.popens[index].poll() for index in self.running()}
            self.exit_codes.update({index: code for index, code in codes.items() if code is not None})
            time.sleep(0.002)
