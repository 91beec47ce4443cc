"""What runs in a rank: bootstrap, load, report, wait for the others, and call `fn`."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from spawnsafe._base.tracebacks import drop_own_frames
from spawnsafe._child import failure, process_group
from spawnsafe._child.bootstrap import allow_breakpoints, bootstrap
from spawnsafe._ipc import stack_file
from spawnsafe._ipc.output import RankOutput
from spawnsafe._ipc.protocol import ChildConfig, ForkConfig, Job, RankConfig, Stage, Status
from spawnsafe._ipc.status_dir import StatusDir
from spawnsafe._platform import system
from spawnsafe._report import errors
from spawnsafe._report.placeholder import raise_if_used
from spawnsafe._state import fork_hooks

# Kept open, and closed for the report of a rank that has used up all the others.
_SPARE_DESCRIPTORS = 4
_LOOK_AT_SIBLINGS_EVERY = 0.2


@dataclass
class Rank:
    """One process of a launch. The parent makes this object, and its methods run in the child."""

    index: int
    config: RankConfig
    status: StatusDir
    tag: system.LaunchTag
    output: RankOutput
    job: Job = field(init=False)
    signals: system.RankSignals = field(init=False)
    _pid: int = field(init=False)
    _spares: list[int] = field(default_factory=list)

    def load(self) -> None:
        """Get the job. This runs where multiprocessing would import the script and load the arguments."""
        global current
        current, source = self, self.config.source
        self._install_handlers()
        with self.reporting(Stage.START):
            if self.config.group:
                process_group.set_variables(self.config.group, self.index, self.config.nprocs)
            if isinstance(source, ForkConfig):
                source.setup()
                allow_breakpoints()
                self.job = source.job
                return self.status.write(Status.LOADED, self.index)
            payload = bootstrap(source, self.index)
        with self.reporting(Stage.LOAD):
            if self.config.dry_run:
                failures = _describe_all(payload.find_failures())
                self._report_state(self.index)
                return self.status.write(Status.LOADED, self.index, failures)
            job, left_out = payload.load()
            self.job = Job(*job)
        return self.status.write(Status.LOADED, self.index, left_out)

    def wait_for_start(self) -> bool:
        """Wait until every rank has loaded. Return False if this one is to leave without entering `fn`."""
        if isinstance(self.config.source, ForkConfig):  # nothing is loaded, so nothing can fail to load
            return True
        go = self.status.wait_for_start(0)
        while go is None and not self.signals.parent_is_gone():
            if not self.config.join and self._siblings_are_ready():
                self.status.release_ranks(go=True)
            go = self.status.wait_for_start(_LOOK_AT_SIBLINGS_EVERY)
        return bool(go)

    def run(self, rank: int) -> None:
        """Call `fn`, and leave its result for the parent."""
        fn, args, kwargs = self.job
        stack_file.write_on_interrupt()  # again, since the start has replaced the handler of SIGINT
        fork_hooks.run()
        if group := self.config.group:
            process_group.join(group, rank, self.config.nprocs, self.status.writable_path(Status.STORE, 0))
        try:
            result = fn(rank, *args, **kwargs)
        except ValueError as error:
            if group and type(error) is ValueError and "default process group twice" in str(error):
                error.args = (f"{error} backend= has already made the group: remove this call, or that option.",)
            raise
        raise_if_used()
        if self.config.keep_results and self.is_this_process():
            from spawnsafe._ipc import results

            results.write(self.status.writable_path(Status.RESULT, rank), "result", result)

    def report_done(self) -> None:
        if self.is_this_process():
            with contextlib.suppress(OSError):
                self.status.write(Status.DONE, self.index)

    def report_failure(self, error: BaseException, stage: Stage, rank: int) -> None:
        with contextlib.suppress(IndexError, OSError):
            while True:  # under XLA, several threads may be here at once
                os.close(self._spares.pop())
        record = failure.describe(drop_own_frames(error), self.index, rank, stage)
        try:
            # The text goes first: sending the exception runs the user's code, which may be slow or may crash.
            self.status.write(Status.FAILED, rank, record)
            from spawnsafe._ipc import results

            results.write_exception(self.status.writable_path(Status.EXCEPTION, rank), error)
            if stage is Stage.RUN and isinstance(error, Exception) and not record.lost_peer:
                self._report_state(rank)
            self.status.write(Status.EXCEPTION_SENT, rank)
        except OSError:  # such as a full disk, and then the parent sees only an exit code
            sys.stderr.write(record.text)
        if stage is not Stage.RUN and not self.config.join:
            # The parent may be busy elsewhere for a long time, so print the error here too, as torch's ranks do.
            sys.stderr.write(record.text)
            self.status.release_ranks(go=False)

    @contextlib.contextmanager
    def reporting(self, stage: Stage) -> Iterator[None]:
        """Report an exception from the block to the parent, and exit."""
        try:
            yield
        except BaseException as error:
            if stage is Stage.RUN and failure.is_clean_exit(error):
                return
            if self.is_this_process():
                self.report_failure(error, stage, self.index)
            raise error if isinstance(error, SystemExit) else SystemExit(1) from None

    def _report_state(self, rank: int) -> None:
        """Describe this process's state, so that the parent can name what torch's start has left behind."""
        source = self.config.source
        if isinstance(source, ChildConfig) and source.before_import is None:
            with contextlib.suppress(Exception):
                from spawnsafe._state import manifest

                self.status.write(Status.STATE, rank, manifest.of_everything())

    def _install_handlers(self) -> None:
        self._pid = os.getpid()
        self.tag.set_here()
        self.output.redirect()
        with open(self.status.path(Status.STACK, self.index), "ab") as file:
            owner = stack_file.Owner(f"rank {self.index}", self.status.workers_folder, os.dup(file.fileno()))
        stack_file.start(owner, self.config.deadline)
        stack_file.write_on_interrupt()
        faulthandler.enable(stack_file.this_process.fd)
        self._spares = [os.open(os.devnull, os.O_RDONLY) for _ in range(_SPARE_DESCRIPTORS)]
        self.signals = system.RankSignals(self._answer_request, self.config.parent_pid)

    def _answer_request(self, error: BaseException | None) -> None:
        """Tell the parent which exception this rank is handling.

        A rank in an `except` or `finally` block has not failed yet, but may be saving its work after an interrupt, or
        may hold the exception that has already brought its peers down.
        """
        with contextlib.suppress(OSError):
            if failure.follows_interrupt(error):
                self.status.write(Status.INTERRUPTED, os.getpid())
            elif isinstance(error, Exception) and self.is_this_process():
                self.status.write(
                    Status.HANDLING, self.index, failure.describe(error, self.index, self.index, Stage.RUN)
                )

    def _siblings_are_ready(self) -> bool:
        """True if each rank has loaded or has been ended from outside. Under torch, the others would run on."""
        missing = set(range(self.config.nprocs)) - self.status.ranks_with(Status.LOADED)
        if not missing:
            return True
        pids = self.status.read_all(Status.PIDS).get(0)
        return bool(pids) and not any(system.is_alive(pids[index]) for index in missing)  # type: ignore[index]

    def is_this_process(self) -> bool:
        """False in a child that `fn` made with `os.fork`, which leaves through the same frames."""
        return self._pid == os.getpid()


current: Rank


def is_first() -> bool:
    return current.index == 0 and not current.config.dry_run


def load_torch_rank(rank: Rank) -> None:
    """Runs in a process of torch's launcher, before the launcher's own code."""
    rank.load()
    rank.signals.before_torch_wrapper()


def run_torch_rank(index: int) -> None:
    """The function that torch's launcher is given."""
    with current.reporting(Stage.RUN):
        current.signals.inside_torch_wrapper()
        if not current.config.dry_run and current.wait_for_start():
            current.run(index)
    with current.reporting(Stage.RUN):  # a block of its own, because `sys.exit(0)` ends the one above
        if current.config.group and current.is_this_process():
            process_group.leave()
    current.report_done()


def _describe_all(failures: list[tuple[int, Exception]]) -> list[tuple[int, str]]:
    for _, error in failures:
        if not failure.is_objects_fault(error):
            raise error
    return [(position, errors.detail(error)) for position, error in failures]
