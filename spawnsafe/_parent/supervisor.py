"""Takes one launch's ranks from their start to an end that is either results or the true cause of a failure.

The supervisor works in whichever thread is waiting for the launch, and has no thread of its own.
"""

from __future__ import annotations

import abc
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from spawnsafe._base.options import Options
from spawnsafe._child.rank import Rank
from spawnsafe._ipc import results
from spawnsafe._ipc.output import OutputPipes
from spawnsafe._ipc.payload_file import PayloadFile
from spawnsafe._ipc.process_stub import Popen
from spawnsafe._ipc.protocol import ChildConfig, ForkConfig, GroupConfig, RankConfig, RankFailure, Status
from spawnsafe._ipc.status_dir import StatusDir
from spawnsafe._parent import diagnosis, stacks, start
from spawnsafe._parent.monitor import Monitor
from spawnsafe._parent.process_tree import ProcessTree
from spawnsafe._platform import system
from spawnsafe._report.report import Report, warn
from spawnsafe._state import manifest

_TIME_BEFORE_STALL_WARNING = 60.0
_log = logging.getLogger("spawnsafe")


class Supervisor(abc.ABC):
    """Starts the ranks of one launch, waits for them, and cleans up. A subclass knows the launcher."""

    load_in_child: Callable[[Rank], None]
    failed_rank_exits = True

    def __init__(self, options: Options, start_method: str, warm: Popen | None = None) -> None:
        self._options, self._start_method, self._warm = options, start_method, warm
        self._output = OutputPipes(options.log_dir)
        system.start_resource_tracker()  # before a forked rank starts one of its own
        self.status = StatusDir()
        self.monitor = Monitor(self.status, self._is_harmless_exit)
        self._tree = ProcessTree(self.status.folder, options.grace_period)
        self.cause: RankFailure | None = None
        self.pending_error: BaseException | None = None  # for the next `wait` to raise
        self.on_release: list[Callable[[], None]] = []
        self._deadline = None if options.timeout is None else time.monotonic() + options.timeout
        self._memory_kills = system.memory_kills()
        self._config: RankConfig | None = None  # only while ranks are being started
        self._lock = threading.RLock()
        self._released = False
        self._start_notes: list[str] = []  # for a rank's exception

    @abc.abstractmethod
    def _call_launcher(self, start_method: str, nprocs: int) -> None:
        """Have the real launcher start every process, with this start method."""

    @abc.abstractmethod
    def is_over(self) -> bool: ...

    @abc.abstractmethod
    def has_loaded(self) -> bool: ...

    @abc.abstractmethod
    def _error_for(self, cause: RankFailure, original: BaseException | None) -> BaseException:
        """Return the exception that the real launcher's users expect."""

    @staticmethod
    def _is_harmless_exit(status: StatusDir, index: int) -> bool:
        """True if the real launcher would not mind that this process has died."""
        return False

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        """Stop the ranks and release everything, whatever goes wrong in the block."""
        try:
            yield
        except BaseException as error:
            self.abort(interrupted=isinstance(error, KeyboardInterrupt | SystemExit))
            raise

    def start(
        self, source: ChildConfig | ForkConfig, nprocs: int, group: GroupConfig | None = None, **flags: bool
    ) -> None:
        """Start the ranks. `flags` are the switches of RankConfig."""
        with contextlib.ExitStack() as stack:
            if isinstance(source, ChildConfig) and isinstance(source.payload, PayloadFile):
                stack.callback(source.payload.close)
            self._config = RankConfig(source, nprocs, os.getpid(), self._deadline, group, **flags)
            stack.callback(setattr, self, "_config", None)  # it would keep the caller's objects alive
            self._start_notes = diagnosis.start_notes(source)
            self._tree.start_watchdog()
            if self._start_method == "fork":
                from spawnsafe._fork import process

                process.stop_thread_pools()
            with start.temporary_start_method(self._start_method, self._start_process) as method:
                self._call_launcher(method, nprocs)
            if not self._config.join:
                self.status.write(Status.PIDS, message=[popen.pid for popen in self.monitor.popens])
        self._output.start()

    def wait_until_loaded(self) -> list[Any]:
        """Wait for every rank to load, and return what they had to say about it."""
        while not self.wait(self.has_loaded, _TIME_BEFORE_STALL_WARNING):
            waiting = sorted(set(range(len(self.monitor.popens))) - self.status.ranks_with(Status.LOADED))
            _log.warning("spawnsafe: still waiting for %s to load", diagnosis.rank_list(waiting))
        return self.load_remarks()

    def load_remarks(self) -> list[Any]:
        remarks = self.status.read_all(Status.LOADED).values()
        return list(dict.fromkeys(remark for some in remarks for remark in some or ()))

    def finish(self) -> dict[int, Any]:
        """Let the ranks enter `fn` and wait for the end. Return their results, if they keep any."""
        with system.termination_deferred():  # from before any rank is in `fn`
            self.status.release_ranks(go=True)
            self.wait(self.is_over)
        ranks = sorted(self.status.ranks_with(Status.RESULT))
        by_rank = {rank: results.read(self.status.path(Status.RESULT, rank)) for rank in ranks}
        self.release()
        warn(Report(warnings=list(dict.fromkeys(found for result in by_rank.values() for found in result.warnings))))
        return {rank: result.value for rank, result in by_rank.items()}

    def wait(self, until: Callable[[], bool], timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Return whether `until()` came true in time. Raise if the launch fails first."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with system.termination_deferred():
            try:
                while True:
                    if system.termination_is_pending():  # first, or ranks that got it too would count as failed
                        self.abort(interrupted=True)
                    if (is_over := self._check(until, grace_period)) or time.monotonic() >= deadline:
                        return is_over
                    self.monitor.wait_for_event(deadline - time.monotonic())
            except KeyboardInterrupt as error:
                if not self._released:
                    stacks.add_to_interrupt(error, stacks.of_launch(self.monitor))
                    self._tree.request_status()  # which also readies the ranks for another Ctrl-C
                raise

    def abort(self, interrupted: bool) -> None:
        if not self._released:
            try:
                self._stop(interrupted=interrupted)
            finally:
                self.release()

    def release(self) -> None:
        """Let go of the launch's pipes and files, once its ranks have ended."""
        with self._lock:
            if self._released:
                return
            self._released = True
        while self.on_release:
            self.on_release.pop()()
        self._output.finish()
        self._tree.release()
        self.status.close()

    def release_if_over(self) -> None:
        """Release a launch whose ranks have ended, without blocking. A failure is kept for the thread that waits."""
        if self._lock.acquire(blocking=False):
            try:
                if not self._released:
                    self._poll()
                    if not self.monitor.running():
                        self._fail(None) if self.monitor.failures() else self.release()
            finally:
                self._lock.release()

    def _start_process(self, process: BaseProcess) -> Any:
        if self._config is None:
            raise RuntimeError("the launch has been stopped")
        index = len(self.monitor.popens)
        with contextlib.closing(self._output.open(index, self.status.folder)) as output:
            rank = Rank(index, self._config, self.status, self._tree.tag, output)
            popen = start.start_rank(process, rank, self.load_in_child, self._start_method, self._warm)
        self._tree.add(popen.pid)
        self.monitor.popens.append(popen)
        return popen

    def _check(self, until: Callable[[], bool], grace_period: float | None) -> bool:
        """Poll once. Return whether the wait is over, or raise the launch's error."""
        with self._lock:
            if not self._released:
                self._poll()
                if self.monitor.failures():
                    self._fail(grace_period)
            if self.pending_error is not None:
                try:
                    raise self.pending_error
                finally:  # a reference from this frame would keep the launch alive until a collection
                    self.pending_error = None
            if self._released or until():
                return True
            if self._deadline is not None and time.monotonic() >= self._deadline:
                with self.abort_on_error():
                    raise TimeoutError(
                        f"the launch did not finish in {self._options.timeout:g} s, and "
                        f"{diagnosis.rank_list(self.monitor.running())} had to be stopped.\n\n"
                        f"{stacks.of_launch(self.monitor)}"
                    )
            return False

    def _poll(self) -> None:
        self.monitor.poll()

    def _fail(self, grace_period: float | None) -> None:
        """Find the cause of a failure, stop the ranks, and leave the error in `pending_error`."""
        with self.abort_on_error():
            self.cause = cause = diagnosis.find_cause(self.monitor, self.failed_rank_exits)
            lost_peer_notes = diagnosis.lost_peer_notes(self.monitor, self._tree) if cause.lost_peer else []
            if grace_period is not None:  # torch's `join(grace_period=)` first lets the others end by themselves
                self.monitor.poll_until(grace_period)
            others = [failure for failure in self.monitor.failures() if failure is not cause]
            self._stop(grace_period)
            original = results.read_exception(self.status.path(Status.EXCEPTION, cause.rank))
            self.pending_error = self._error_for(cause, original)
            notes = diagnosis.notes(self.monitor, cause, others, self._memory_kills)
            notes += self._start_notes if cause.text else []
            if state := self.status.read_all(Status.STATE).get(cause.rank):
                notes += manifest.failure_notes(state, cause.summary)
            diagnosis.add_notes(self.pending_error, notes + lost_peer_notes)
            self.release()

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        if system.termination_is_pending():
            stacks.say("terminated", stacks.of_launch(self.monitor))
        self._tree.stop(grace_period, interrupted)
        self.monitor.reap()
