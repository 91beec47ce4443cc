"""The steps of a launch.

(fn, args) -> preflight -> write the payload -> start -> every rank loads -> go -> supervise -> results
                  |                                             |
                  +------------------ culprits <----------------+ -> fork gate -> fork, or PreflightError

The preflight chooses the start. If ranks with torch's start fail to load, the launch is made again with fork's.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spawnsafe._base.options import Options
from spawnsafe._child import rank
from spawnsafe._ipc import check_file
from spawnsafe._ipc.payload_file import PayloadFile
from spawnsafe._ipc.process_stub import Popen
from spawnsafe._ipc.protocol import GROUP_VARIABLES, ChildConfig, ForkConfig, GroupConfig, Job, Stage
from spawnsafe._parent import dry_run, preflight, unjoined, workers
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._parent.torch_supervisor import stock_load_error
from spawnsafe._pickling.converter import labelled
from spawnsafe._pickling.pack import Packer
from spawnsafe._platform import system
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn
from spawnsafe._upstream import mp_internals

if TYPE_CHECKING:
    from spawnsafe._fork.fallback_rank import Fallback


@dataclass
class Launch:
    """One call of a launcher, with its arguments checked and its options read."""

    job: Job
    options: Options
    supervisor: Callable[..., Supervisor]  # the class for torch's launcher or for torch_xla's
    nprocs: int
    start_method: str = "spawn"
    join: bool = True
    keep_results: bool = False
    group: GroupConfig | None = None
    pickles_under_fork: bool = False  # as `xmp.spawn` does
    _step_began: float = field(default_factory=time.perf_counter)

    def run(self) -> Any:
        """Return the results by rank or, without `join`, the supervisor of the running ranks."""
        if self.options.check_into:
            check_file.write_report_and_exit(self.check(), self.options.check_into)
        if self._is_plain_fork:
            return self._fork(self._fork_hazards(self.job))
        if self.start_method != "fork":
            mp_internals.refuse_start_during_import()
        return self._send(self._request())

    def check(self, load: bool = True) -> Report:
        """Take the same steps without sharing anything or running `fn`, and say how they would end."""
        if self._is_plain_fork:
            return self._fork_hazards(self.job, is_trial=True)
        report = dry_run.check(request := self._request(), load and self.start_method != "fork")
        request.reductions.clear()
        if not report.ok:
            self._ask_fork_gate(report, is_trial=True)
        return dataclasses.replace(report)  # the copy holds no exceptions, and so none of the arguments

    def _request(self) -> preflight.Request:
        root = tuple(map(labelled, Job._fields, self.job))
        return preflight.Request(root, self.options, self.nprocs, rank.is_first, to_forks=self.start_method == "fork")

    def _send(self, request: preflight.Request) -> Any:
        """Start ranks that load the job from a payload."""
        packer, payload, report = preflight.prepare(request)
        if not report.ok:
            return self._fall_back(report, packer)
        self._log_step("packed", report)
        if self.start_method == "fork":
            report.warnings += self._fork_hazards(None).warnings

        with self._warm_start(packer, report) as warm:
            config = workers.child_config(PayloadFile(payload, self.nprocs, self.start_method), packer)
            supervisor = self._start(config, self.start_method, warm)
        del payload, config
        self._log_step("shipped and started")

        try:
            with supervisor.abort_on_error():
                left_out = supervisor.wait_until_loaded() if self.join or packer.receiver.doubts() else []
        except Exception as error:
            stage = supervisor.cause.stage if supervisor.cause else None
            if again := request.second_attempt(packer, stage):
                return self._send(again)
            if stage is not Stage.LOAD:
                raise
            load_error = error
        else:
            self._log_step("loaded")
            packer.reductions.clear()
            report.warnings += findings.left_out(left_out if self.join else [])
            return self._go(supervisor, report)
        return self._fall_back(dry_run.explain_load_failure(packer, self.options, load_error), packer, load_error)

    def _fall_back(self, report: Report, packer: Packer, load_error: Exception | None = None) -> Any:
        """Fork, if the gate finds that safe, and otherwise raise the report."""
        packer.reductions.clear()
        if (fallback := self._ask_fork_gate(report)) is None:
            raise findings.refusal(report, load_error, stock_load_error(load_error))
        return self._fork(dataclasses.replace(report), fallback)

    def _fork(self, report: Report, fallback: Fallback | None = None) -> Any:
        self._log_step("forking", report)
        warn(report)  # before the fork, because forked ranks enter `fn` at once
        config = ForkConfig(self.job, workers.child_setup(our_loaders=fallback is not None), fallback, report.start)
        return self._go(self._start(config, "fork"), Report())

    def _start(self, source: ChildConfig | ForkConfig, start_method: str, warm: Popen | None = None) -> Supervisor:
        unjoined.release_finished()
        supervisor = self.supervisor(self.options, start_method, warm)
        with supervisor.abort_on_error():
            supervisor.start(source, self.nprocs, join=self.join, keep_results=self.keep_results, group=self.group)
        return supervisor

    def _go(self, supervisor: Supervisor, report: Report) -> Any:
        with supervisor.abort_on_error():
            warn(report)
            return supervisor.finish() if self.join else supervisor

    @property
    def _is_plain_fork(self) -> bool:
        """True if the user has asked for a fork, in which nothing is sent."""
        return self.start_method == "fork" and not self.pickles_under_fork

    def _ask_fork_gate(self, report: Report, is_trial: bool = False) -> Fallback | None:
        if not system.HAS_FORK:
            return None
        from spawnsafe._fork import fallback

        return fallback.decide(report, self.job, self.nprocs, self.options, is_trial)

    def _fork_hazards(self, inherited: Job | None, is_trial: bool = False) -> Report:
        from spawnsafe._fork import fallback

        return Report("fork", warnings=fallback.hazards(inherited, self.nprocs, is_trial))

    def _warm_start(self, packer: Packer, report: Report) -> AbstractContextManager[Popen | None]:
        if not (self.options.warm and self.start_method == "spawn"):
            return contextlib.nullcontext()
        from spawnsafe._warm import client

        own_variables = GROUP_VARIABLES if self.group else ()
        return client.reserve(packer.receiver, report, self.nprocs, for_ranks=True, own_variables=own_variables)

    def _log_step(self, done: str, report: Report | None = None) -> None:
        """Print what SPAWNSAFE_LOG=info shows."""
        if self.options.verbose:
            seconds, details = time.perf_counter() - self._step_began, "" if report is None else f"\n{report}"
            print(f"spawnsafe: {done} ({seconds:.3f} s){details}", file=sys.stderr)
            self._step_began = time.perf_counter()
