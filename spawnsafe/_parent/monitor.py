"""Keeps track of which ranks have ended or failed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from spawnsafe._ipc.protocol import LOST_EXIT_CODE, RankFailure, Stage, Status
from spawnsafe._ipc.status_dir import StatusDir
from spawnsafe._platform import system
from spawnsafe._report import stacks

# A rank's sentinel stays open if the rank has forked, so its death has to be polled for as well.
_POLL = 0.1
_TIME_TO_REAP = 2.0


class Monitor:
    """Reads the ranks' reports and exit codes, and tells when one has failed."""

    def __init__(self, status: StatusDir, is_harmless_exit: Callable[[StatusDir, int], bool]) -> None:
        self.status = status
        self.popens: list[Any] = []
        self.exit_codes: dict[int, int] = {}
        self._is_harmless_exit = is_harmless_exit
        self._reported: dict[int, RankFailure] = {}  # by rank
        self._unreported: list[RankFailure] = []  # of processes that ended without writing a failure
        self._closed_sentinels: set[int] = set()
        self._last_poll = time.monotonic()

    def running(self) -> list[int]:
        return [index for index in range(len(self.popens)) if index not in self.exit_codes]

    def failures(self) -> list[RankFailure]:
        """Return the failures so far, the likeliest cause first.

        Time alone would not do: a `finally` block can make the true cause report after the ranks that it brought down.
        """
        found = [*self._reported.values(), *self._unreported]
        return sorted(found, key=lambda f: (f.lost_peer, self.exit_codes.get(f.process) == system.TERMINATED, f.when))

    def exit_code(self, failure: RankFailure) -> int:
        return failure.chosen_code or self.exit_codes.get(failure.process, 0)

    def crash_dump(self, index: int) -> str:
        """Return what faulthandler wrote as a rank crashed, if anything."""
        with contextlib.suppress(OSError):
            dump = stacks.last_dump(Path(self.status.path(Status.STACK, index)).read_bytes())
            if dump.startswith(stacks.CRASH_HEADINGS):
                return dump
        return ""

    def poll(self) -> None:
        last_seen, self._last_poll = self._last_poll, time.monotonic()
        self.status.drain_wakeups()
        ended = {index: code for index in self.running() if (code := self._poll_process(index)) is not None}
        self.exit_codes.update(ended)
        self._reported.update(self.status.read_all(Status.FAILED, skip=self._reported))
        for index in ended.keys() - {failure.process for failure in self._reported.values()}:
            has_loaded = index in self.status.ranks_with(Status.LOADED) | self.status.ranks_with(Status.DONE)
            if (ended[index] or not has_loaded) and not self._is_harmless_exit(self.status, index):
                when = self._crash_time(index) or last_seen
                self._unreported.append(RankFailure(index, index, when, Stage.RUN if has_loaded else Stage.START))

    def wait_for_event(self, seconds: float) -> None:
        """Sleep until there may be something new to see."""
        running = self.running()
        sentinels = {self.popens[index].sentinel: index for index in running if index not in self._closed_sentinels}
        # A sentinel closes a moment before its process can be reaped.
        pause = 0.005 if self._closed_sentinels.intersection(running) else _POLL
        with contextlib.suppress(OSError, ValueError):  # another thread has ended the launch
            ready = system.wait_for_any([self.status.wakeup_pipe, *sentinels], max(0, min(seconds, pause)))
            self._closed_sentinels.update(sentinels[sentinel] for sentinel in ready if sentinel in sentinels)

    def poll_until(self, seconds: float, condition: Callable[[], bool] = lambda: False) -> None:
        """Keep polling for that long, or until the condition holds or no rank is left."""
        deadline = time.monotonic() + seconds
        while self.running() and not condition() and time.monotonic() < deadline:
            self.wait_for_event(deadline - time.monotonic())
            self.poll()

    def reap(self) -> None:
        """Collect the exit codes of ranks that were stopped, without counting them as failures."""
        deadline = time.monotonic() + _TIME_TO_REAP
        while self.running() and time.monotonic() < deadline:
            codes = {index: self.popens[index].poll() for index in self.running()}
            self.exit_codes.update({index: code for index, code in codes.items() if code is not None})
            time.sleep(0.002)

    def _poll_process(self, index: int) -> int | None:
        popen = self.popens[index]
        if popen.poll() is None and not psutil.pid_exists(popen.pid):
            time.sleep(_POLL)  # another thread may be about to hand the code over
            if popen.poll() is None:  # the program ignores SIGCHLD, or reaps all children itself
                popen.returncode = 0 if index in self.status.ranks_with(Status.DONE) else LOST_EXIT_CODE
        return popen.returncode

    def _crash_time(self, index: int) -> float | None:
        """Return when a rank wrote the stack of its crash, on the monotonic clock."""
        with contextlib.suppress(OSError):
            if system.is_crash(self.exit_codes[index]) and self.crash_dump(index):
                return time.monotonic() - (time.time() - os.path.getmtime(self.status.path(Status.STACK, index)))
        return None
