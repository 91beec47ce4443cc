"""What runs in a rank: arrive, load, report, wait for the others, and call `fn`."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spawnsafe._pickling.gc_pause import gc_paused
from spawnsafe._ranks.custody import inquiry, mark
from spawnsafe._ranks.inside import below, preparation
from spawnsafe._ranks.inside.orders import Job, Orders
from spawnsafe._ranks.transport import failure
from spawnsafe._ranks.transport.failure import Stage
from spawnsafe._upstream import mp_internals

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from spawnsafe._ranks.transport.board import Board

# Held back for the report of a rank that has used up all the others.
_SPARE_DESCRIPTORS = 4


@dataclass
class Rank:
    index: int
    orders: Orders
    board: Board
    mark: int
    settings: dict[str, str]
    outputs: list[Connection]
    job: Job = field(init=False)
    pid: int = field(init=False)
    spares: list[int] = field(default_factory=list)

    def arrive(self) -> None:
        """Runs where multiprocessing would import the script and load the arguments."""
        global current
        current = self
        self._settle_in()
        with self.reporting(Stage.START), gc_paused():
            if self.orders.inherited_setup is not None:
                self.orders.inherited_setup()
            if isinstance(cargo := self.orders.cargo, Job):
                self.job = cargo
                return self._report_loaded([])
            preparation.import_main(self.orders.script)
            import torch  # noqa: F401  # as under torch's launcher, and after the script has set its variables

            opened = cargo.open()
        with self.reporting(Stage.LOAD):
            if self.orders.trial:
                return self._report_loaded(_explained(opened.find_failures()))
            job, left_out = opened.load()
            self.job = Job(*job)
        return self._report_loaded(left_out)

    def _settle_in(self) -> None:
        self.pid = os.getpid()
        mark.wear(self.mark)
        mp_internals.process_settings(multiprocessing.current_process()).update(self.settings)
        if self.outputs:
            from spawnsafe._ranks.transport import logs

            logs.redirect(self.outputs)
        stacks = open(self.board.path("stack", self.index), "ab", buffering=0)  # noqa: SIM115
        faulthandler.enable(stacks)
        self.spares = [os.open(os.devnull, os.O_RDONLY) for _ in range(_SPARE_DESCRIPTORS)]
        faulthandler.unregister(inquiry.SIGNAL)  # a forked rank may have it from a parent that is a rank too
        if not callable(signal.getsignal(inquiry.SIGNAL)):
            signal.signal(inquiry.SIGNAL, self._answer)
        if self.orders.answers_for_stack:
            faulthandler.register(inquiry.SIGNAL, stacks, chain=True)
        below.install()

    def is_this_process(self) -> bool:
        """False in a child that `fn` made with `os.fork`, which leaves through the same frames."""
        return self.pid == os.getpid()

    def _answer(self, *_: object) -> None:
        error = sys.exc_info()[1]
        with contextlib.suppress(OSError):
            if inquiry.follows_interrupt(error):
                self.board.post(inquiry.INTERRUPTED, os.getpid())
            elif isinstance(error, Exception) and self.is_this_process():
                self.board.post(inquiry.HANDLING, self.index, failure.caught(self.index, self.index, Stage.RUN, error))

    def _report_loaded(self, remarks: list[Any]) -> None:
        self.board.post("loaded", self.index, remarks)
        if not self.orders.parent_releases and len(self.board.posted("loaded")) == self.orders.barrier:
            self.board.open_gate(go=True)

    def run(self, rank: int) -> None:
        fn, args, kwargs = self.job
        result = fn(rank, *args, **kwargs)
        if self.orders.keep_results and self.is_this_process():
            from spawnsafe._ranks.transport import replies

            replies.write(self.board.place("result", rank), "result", result)

    def report_done(self) -> None:
        """Needed only if the exit code gets lost."""
        if self.is_this_process():
            with contextlib.suppress(OSError):
                open(self.board.place("done", self.index), "wb").close()

    def report(self, error: BaseException, stage: Stage, rank: int) -> None:
        with contextlib.suppress(IndexError, OSError):
            while True:  # under XLA, several threads may be here at once
                os.close(self.spares.pop())
        record = failure.caught(self.index, rank, stage, error)
        try:
            # The text goes first: sending the object runs the user's code, which may be slow or may crash.
            self.board.post("failed", rank, record)
            from spawnsafe._ranks.transport import replies

            replies.write_exception(self.board.place("exception", rank), error)
            self.board.post("explained", rank)
        except OSError:  # such as a full disk, and then the parent sees only an exit code
            sys.stderr.write(record.text)
        if stage is not Stage.RUN and self.orders.barrier and not self.orders.parent_releases:
            # The parent may be busy elsewhere for a long time, so say it here too, as torch's ranks do.
            sys.stderr.write(record.text)
            self.board.open_gate(go=False)

    @contextlib.contextmanager
    def reporting(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Drop this frame. A frozen dataclass would refuse an assignment.
            BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)
            if stage is Stage.RUN and failure.is_clean_exit(error):
                return
            if self.is_this_process():
                self.report(error, stage, self.index)
            raise error if isinstance(error, SystemExit) else SystemExit(1) from None


def _explained(failures: list[tuple[int, Exception]]) -> list[tuple[int, str]]:
    from spawnsafe._report import errors

    for _, error in failures:
        if not failure.is_objects_fault(error):
            raise error
    return [(position, errors.detail(error)) for position, error in failures]


current: Rank
