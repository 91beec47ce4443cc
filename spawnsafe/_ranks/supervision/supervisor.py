"""The life of one launch's ranks: start, load, go, and an end that is either results or the true cause.

It works in whichever thread is waiting for the launch, and has none of its own.
"""

from __future__ import annotations

import abc
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from spawnsafe._fork import pools
from spawnsafe._options import Options
from spawnsafe._ranks.custody import leftovers
from spawnsafe._ranks.custody.custody import Custody
from spawnsafe._ranks.inside import below
from spawnsafe._ranks.inside.entry import Rank
from spawnsafe._ranks.inside.orders import Orders
from spawnsafe._ranks.supervision import diagnosis, postmortem, starter, termination
from spawnsafe._ranks.supervision.watch import Watch
from spawnsafe._ranks.transport import replies
from spawnsafe._ranks.transport.failure import Failure
from spawnsafe._ranks.transport.logs import Logs
from spawnsafe._ranks.transport.shipment import Shipment
from spawnsafe._ranks.warm.client import Helper
from spawnsafe._report.report import Report, warn

_STALL = 60.0
_log = logging.getLogger("spawnsafe")


class Supervisor(abc.ABC):
    arrive: Callable[[Rank], None]
    failed_rank_exits = True

    def __init__(self, orders: Orders, options: Options, start_method: str, helper: Helper | None = None) -> None:
        self._orders, self._options, self._start_method, self._helper = orders, options, start_method, helper
        orders.answers_for_stack = options.timeout is not None
        orders.inherited_setup = below.inherited_setup
        self._logs = Logs(options.log_dir) if options.log_dir else None
        self._custody = Custody(options.grace_period)
        self.board = self._custody.board
        self.watch = Watch(self.board)
        self.cause: Failure | None = None
        self.pending_error: BaseException | None = None  # for the next `wait` to raise
        self.on_release: list[Callable[[], None]] = []
        self._started = time.monotonic()
        self._memory_kills = postmortem.memory_kills()
        self._lock = threading.RLock()
        self._stopping = self._released = False

    @abc.abstractmethod
    def _launch(self) -> None:
        """Call the real launcher, inside `self._own_start_method()`."""

    @abc.abstractmethod
    def is_over(self) -> bool: ...

    @abc.abstractmethod
    def has_loaded(self) -> bool: ...

    @abc.abstractmethod
    def _error_for(self, cause: Failure, original: BaseException | None) -> BaseException:
        """The exception that the real launcher's users expect."""

    @contextlib.contextmanager
    def attended(self) -> Iterator[None]:
        """Whatever goes wrong inside, the ranks are stopped and everything is released."""
        try:
            yield
        except BaseException as error:
            self.abort(interrupted=isinstance(error, KeyboardInterrupt | SystemExit))
            raise

    def start(self) -> None:
        self._custody.start_janitor()
        if self._start_method == "fork":
            pools.quieten()
        self._launch()
        if self._logs:
            self._logs.start()

    def wait_until_loaded(self) -> list[Any]:
        """Return what the ranks remarked on while they loaded."""
        while not self.wait(self.has_loaded, _STALL):
            waiting = sorted(set(range(len(self.watch.popens))) - self.board.posted("loaded"))
            _log.warning("spawnsafe: still waiting for %s to load", postmortem.ranks(waiting))
        return self.load_remarks()

    def load_remarks(self) -> list[Any]:
        return list(dict.fromkeys(remark for some in self.board.read_all("loaded").values() for remark in some))

    def finish(self) -> dict[int, Any]:
        """Let the ranks enter `fn` and wait for the end. Return their results, if they keep any."""
        with termination.deferred():  # from before any rank is in `fn`
            self.board.open_gate(go=True)
            self.wait(self.is_over)
        results = {rank: replies.read(self.board.path("result", rank)) for rank in sorted(self.board.posted("result"))}
        self.release()
        warn(Report(warnings=list(dict.fromkeys(found for reply in results.values() for found in reply.warnings))))
        return {rank: reply.value for rank, reply in results.items()}

    def wait(self, until: Callable[[], bool], timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Return whether `until()` came true in time. Raise if the launch fails first."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with termination.deferred():
            while not self._has_come(until, grace_period):
                if termination.is_pending():
                    self.abort(interrupted=True)
                elif time.monotonic() >= deadline:
                    return False
                else:
                    self.watch.doze(deadline - time.monotonic())
        return True

    def abort(self, interrupted: bool) -> None:
        if not self._released:
            try:
                self._stop(interrupted=interrupted)
            finally:
                self.release()

    def release(self) -> None:
        with self._lock:
            if self._released:
                return
            self._released = True
        while self.on_release:
            self.on_release.pop()()
        if self._logs:
            self._logs.finish()
        self._custody.release()

    def release_if_over(self) -> None:
        """Never blocks on a thread that is waiting for this launch, and keeps a failure for that thread."""
        if self._lock.acquire(blocking=False):
            try:
                if not self._released:
                    self._poll()
                    if not self.watch.running():
                        self._fail(None) if self.watch.failures() else self.release()
            finally:
                self._lock.release()

    def _own_start_method(self) -> contextlib.AbstractContextManager[str]:
        return starter.start_method(self._start_method, self._start_process)

    def _start_process(self, process: BaseProcess) -> Any:
        if self._stopping:
            raise RuntimeError("the launch has been stopped")
        index = len(self.watch.popens)
        outputs = self._logs.pipes(index) if self._logs else []
        rank = Rank(index, self._orders, self.board, self._custody.mark, leftovers.settings(self.board.folder), outputs)
        warm = self._helper.starter(self.board.path("done", index)) if self._helper else None
        try:
            popen = starter.start(process, rank, self.arrive, self._start_method, warm)
        finally:
            for end in outputs:
                end.close()
        self._custody.add(popen.pid)
        self.watch.popens.append(popen)
        return popen

    def _close_shipment(self) -> None:
        if isinstance(self._orders.cargo, Shipment):
            self._orders.cargo.close()

    def _has_come(self, until: Callable[[], bool], grace_period: float | None) -> bool:
        with self._lock:
            if not self._released:
                self._poll()
                if self.watch.failures():
                    self._fail(grace_period)
            if self.pending_error is not None:
                try:
                    raise self.pending_error
                finally:  # a reference from this frame would keep the launch alive until a collection
                    self.pending_error = None
            if self._released or until():
                return True
            if self._options.timeout is not None and time.monotonic() >= self._started + self._options.timeout:
                with self.attended():
                    raise diagnosis.timeout_error(self.watch, self._custody, self._options.timeout)
            return False

    def _poll(self) -> None:
        self.watch.poll()

    def _fail(self, grace_period: float | None) -> None:
        with self.attended():
            self.cause = cause = diagnosis.cause(self.watch, self.failed_rank_exits)
            suspicions = diagnosis.suspicions(self.watch, self._custody) if cause.bystander else []
            if grace_period is not None:  # torch's `join(grace_period=)` first lets the others end by themselves
                self.watch.linger(grace_period)
            others = [failure for failure in self.watch.failures() if failure is not cause]
            self._stop(grace_period)
            cause.exit_code = cause.chosen_code or self.watch.exit_codes.get(cause.process)
            original = replies.read_exception(self.board.path("exception", cause.rank))
            self.pending_error = self._error_for(cause, original)
            notes = postmortem.notes(cause, others, self.board, self._memory_kills)
            postmortem.add_notes(self.pending_error, notes + suspicions)
            self.release()

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        self._stopping = True
        self._custody.stop(grace_period, interrupted)
        self.watch.reap()
