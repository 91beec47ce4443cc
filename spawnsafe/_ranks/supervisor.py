"""Watches the ranks of one launch, and ends the launch with its true cause when one of them fails.

It works in whichever thread is waiting for the launch, and has none of its own.
"""

from __future__ import annotations

import abc
import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import connection, util
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

import psutil

from spawnsafe._fork import pools
from spawnsafe._options import Options
from spawnsafe._ranks import below, inquiry, leftovers, postmortem, replies, starter
from spawnsafe._ranks.custody import Custody
from spawnsafe._ranks.entry import Orders, Rank
from spawnsafe._ranks.failure import Failure, Stage
from spawnsafe._ranks.logs import Logs

# A rank's pipe stays open if it has forked, so its death has to be polled for as well.
_POLL = 0.1
_STALL = 60.0
_TIME_TO_EXPLAIN = 10.0
_LOST_EXIT_CODE = 255
_NEVER_JOINED = "spawnsafe: a launch that was never joined has failed: %s"
_log = logging.getLogger("spawnsafe")
_unattended: set[Supervisor] = set()
os.register_at_fork(after_in_child=_unattended.clear)


class Supervisor(abc.ABC):
    # How long a failed rank gets to finish exiting, and the true cause to show up behind a bystander.
    settling_time = 5.0
    arrive: Callable[[Rank], None]

    def __init__(self, orders: Orders, options: Options, base: str, warm: Any = None) -> None:
        for earlier in list(_unattended):
            earlier._release_if_over()
        self._orders, self._options, self._base, self._warm = orders, options, base, warm
        orders.answers_for_stack = options.timeout is not None
        orders.inherited_setup = below.inherited_setup
        self._logs = Logs(options.log_dir) if options.log_dir else None
        self._custody = Custody(options.grace_period)
        self.board = self._custody.board
        self.popens: list[Any] = []
        self.exit_codes: dict[int, int] = {}
        self.cause: Failure | None = None
        self._failures: dict[int, Failure] = {}
        self._closed_pipes: set[int] = set()
        self._error: BaseException | None = None
        self._started = self._last_poll = time.monotonic()
        self._memory_kills = postmortem.memory_kills()
        self._exit_hooks: list[util.Finalize[Any]] = []
        self._lock = threading.RLock()
        self._stopping = self._released = False

    @abc.abstractmethod
    def _launch(self) -> None:
        """Call the real launcher, inside `self._start_method()`."""

    @abc.abstractmethod
    def is_over(self) -> bool: ...

    @abc.abstractmethod
    def _has_loaded(self) -> bool: ...

    @abc.abstractmethod
    def _error_for(self, cause: Failure, original: BaseException | None) -> BaseException:
        """The exception that the real launcher's users expect."""

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """Whatever goes wrong inside, the ranks are stopped and everything is released."""
        try:
            yield
        except BaseException as error:
            self._abort(interrupted=isinstance(error, KeyboardInterrupt | SystemExit))
            raise

    def start(self) -> None:
        self._custody.start_janitor()
        if self._base == "fork":
            pools.quieten()
        self._launch()
        if self._logs:
            self._logs.start()

    def wait_until_loaded(self) -> list[Any]:
        """Return what the ranks remarked on while they loaded."""
        while not self.wait(self._has_loaded, _STALL):
            waiting = sorted(set(range(len(self.popens))) - self.board.posted("loaded"))
            _log.warning("spawnsafe: still waiting for %s to load", postmortem.ranks(waiting))
        remarks = (self.board.read("loaded", index) for index in sorted(self.board.posted("loaded")))
        return list(dict.fromkeys(remark for some in remarks for remark in some))

    def finish(self) -> dict[int, Any]:
        """Let the ranks enter `fn` and wait for the end. Return their results, if they keep any."""
        self.board.release(go=True)
        self.wait(self.is_over)
        results = {rank: replies.read(self.board.path("result", rank)) for rank in sorted(self.board.posted("result"))}
        self.release()
        return results

    def leave_unattended(self) -> None:
        """For `join=False`: the caller may never wait, so clean up at the next launch or at exit."""
        _unattended.add(self)
        self._exit_hooks = [
            util.Finalize(None, self._before_exit, exitpriority=100),
            util.Finalize(None, self._after_exit, exitpriority=-100),  # after children have been joined
        ]

    def wait(self, until: Callable[[], bool], timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Return whether `until()` came true in time. Raise if the launch fails first."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        limit = self._started + (math.inf if self._options.timeout is None else self._options.timeout)
        while True:
            with self._lock:
                self._poll()
                if self._failures and not self._released:
                    self._fail(grace_period)
                if self._error is not None:
                    try:
                        raise self._error
                    finally:  # a reference from this frame would keep the launch alive until a collection
                        self._error = None
                if self._released or until():
                    return True
                if time.monotonic() >= limit:
                    self._time_out()
            if time.monotonic() >= deadline:
                return False
            self._doze(min(deadline, limit) - time.monotonic())

    def release(self) -> None:
        with self._lock:
            if self._released:
                return
            self._released = True
        _unattended.discard(self)
        for hook in self._exit_hooks:
            hook.cancel()
        if self._logs:
            self._logs.finish()
        self._custody.release()

    def _start_method(self) -> contextlib.AbstractContextManager[str]:
        return starter.start_method(self._base, self._start_process)

    def _start_process(self, process: BaseProcess) -> Any:
        if self._stopping:
            raise RuntimeError("the launch has been stopped")
        index = len(self.popens)
        outputs = self._logs.pipes(index) if self._logs else []
        rank = Rank(index, self._orders, self.board, self._custody.mark, leftovers.settings(self.board.folder), outputs)
        warm = self._warm and self._warm.starter(self.board.path("done", index))
        try:
            popen = starter.start(process, rank, self.arrive, self._base, warm)
        finally:
            for end in outputs:
                end.close()
        self._custody.add(popen.pid)
        self.popens.append(popen)
        return popen

    def _running(self) -> list[int]:
        return [index for index in range(len(self.popens)) if index not in self.exit_codes]

    def _poll(self) -> None:
        if self._released:
            return
        last_seen, self._last_poll = self._last_poll, time.monotonic()
        self.board.silence()
        ended = {index: code for index in self._running() if (code := self._exit_code(index)) is not None}
        self.exit_codes.update(ended)
        for rank in self.board.posted("failed") - self._failures.keys():
            self._failures[rank] = self.board.read("failed", rank)
        reported = {failure.process for failure in self._failures.values()}
        loaded = self.board.posted("loaded") | self.board.posted("done")
        for index, code in ended.items():
            if index not in reported and (code or index not in loaded):
                stage = Stage.RUN if index in loaded else Stage.START
                when = postmortem.crash_time(self.board, index, code) or last_seen
                self._failures[-1 - index] = Failure(index, index, when, stage)
        for failure in self._failures.values():
            failure.exit_code = self.exit_codes.get(failure.process)

    def _exit_code(self, index: int) -> int | None:
        popen = self.popens[index]
        if popen.poll() is None and not psutil.pid_exists(popen.pid):
            time.sleep(_POLL)  # another thread, or a helper process, may be about to hand the code over
            if popen.poll() is None:  # the program ignores SIGCHLD, or reaps all children itself
                popen.returncode = 0 if index in self.board.posted("done") else _LOST_EXIT_CODE
        return popen.returncode

    def _doze(self, seconds: float) -> None:
        running = self._running()
        pipes = {self.popens[index].sentinel: index for index in running if index not in self._closed_pipes}
        # A pipe closes a moment before its process can be reaped.
        pause = 0.005 if self._closed_pipes.intersection(running) else _POLL
        with contextlib.suppress(OSError, ValueError):  # another thread has ended the launch
            ready = connection.wait([self.board.bell, *pipes], max(0, min(seconds, pause)))
            self._closed_pipes.update(pipes[pipe] for pipe in ready if pipe in pipes)

    def _linger(self, until: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running() and not until() and time.monotonic() < deadline:
            self._doze(deadline - time.monotonic())
            self._poll()

    def _first_failure(self) -> Failure:
        return min(self._failures.values(), key=Failure.precedence)

    def _cause_is_clear(self) -> bool:
        first = self._first_failure()
        return not first.bystander and (first.exit_code is not None or not self.settling_time)

    def _fail(self, grace_period: float | None) -> None:
        with self.attended():
            self._linger(self._cause_is_clear, self.settling_time or 1.0)
            self.cause = cause = self._first_failure()
            self._linger(lambda: self._has_explained(cause), _TIME_TO_EXPLAIN)
            suspicions = self._suspicions() if cause.bystander else []
            if grace_period is not None:  # torch's `join(grace_period=)` first lets the others end by themselves
                self._linger(bool, grace_period)
            others = sorted((f for f in self._failures.values() if f is not cause), key=Failure.precedence)
            self._stop(grace_period)
            cause.exit_code = cause.chosen_code or self.exit_codes.get(cause.process)
            original = replies.read_exception(self.board.path("exception", cause.rank))
            self._error = self._error_for(cause, original)
            notes = postmortem.notes(cause, others, self.board, self._memory_kills)
            postmortem.add_notes(self._error, notes + suspicions)
            self.release()

    def _has_explained(self, failure: Failure) -> bool:
        return failure.process in self.exit_codes or failure.rank in self.board.posted("explained")

    def _suspicions(self) -> list[str]:
        self._custody.signal_ranks(inquiry.SIGNAL)
        self._linger(bool, 0.5)
        handling = [self.board.read(inquiry.HANDLING, i) for i in sorted(self.board.posted(inquiry.HANDLING))]
        return postmortem.suspicions(handling, sorted(i for i, code in self.exit_codes.items() if code == 0))

    def _time_out(self) -> NoReturn:
        with self.attended():
            running = self._running()
            self._custody.signal_ranks(inquiry.SIGNAL)
            self._linger(lambda: all(postmortem.read_stack(self.board, index) for index in running), 2)
            time.sleep(0.2)  # the last of them is still writing
            raise TimeoutError(
                f"the launch did not finish in {self._options.timeout:g} s, and "
                f"{postmortem.ranks(running)} had to be stopped.\n\n{postmortem.grouped_stacks(self.board, running)}"
            )

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        self._stopping = True
        self._custody.stop(grace_period, interrupted)
        deadline = time.monotonic() + 2
        while self._running() and time.monotonic() < deadline:
            codes = {index: self.popens[index].poll() for index in self._running()}
            self.exit_codes.update({index: code for index, code in codes.items() if code is not None})
            time.sleep(0.002)

    def _abort(self, interrupted: bool) -> None:
        if not self._released:
            try:
                self._stop(interrupted=interrupted)
            finally:
                self.release()

    def _release_if_over(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._poll()
            if not self._running() and not self._released:
                self._fail(None) if self._failures else self.release()
        finally:
            self._lock.release()

    def _before_exit(self) -> None:
        """multiprocessing is about to wait for the ranks, which must not be for ever."""
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self._abort(interrupted=True)
        elif not self._released:
            try:
                self.wait(self._has_loaded)
            except Exception as error:
                _log.error(_NEVER_JOINED, error)

    def _after_exit(self) -> None:
        self._release_if_over()
        # SIGTERM is how the program, or multiprocessing at exit, ends ranks that are no longer wanted.
        if self._error is not None and self.cause is not None and self.cause.exit_code != -signal.SIGTERM:
            _log.error(_NEVER_JOINED, self._error)
