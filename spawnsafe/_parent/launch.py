"""The steps of a launch.

(fn, args) -> preflight -> write the payload -> start -> every rank loads -> go -> supervise -> results
                  |                                             |
                  +------------------ culprits <----------------+ -> fork gate -> fork, or PreflightError
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spawnsafe._base.options import Inherit, Options, read_inherit, read_options
from spawnsafe._ipc import check_file, shared_memory
from spawnsafe._ipc.payload_file import PayloadFile
from spawnsafe._ipc.process_stub import Popen
from spawnsafe._ipc.protocol import GROUP_VARIABLES, ChildConfig, ForkConfig, GroupConfig, Job, Stage
from spawnsafe._parent import errors, preflight, unjoined, workers
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._pickling.pack import Packer
from spawnsafe._pickling.registry import INTEGRATION_NOTES
from spawnsafe._platform import system
from spawnsafe._project.main_script import Script, reimportable
from spawnsafe._report import findings
from spawnsafe._report.finding import Finding
from spawnsafe._report.report import Report, warn
from spawnsafe._upstream import mp_internals

if TYPE_CHECKING:
    from spawnsafe._fork.fallback import ToShare
    from spawnsafe._fork.fallback_rank import Fallback

# An integration sets this while a framework spawns where it would have forked. Such a launch has `inherit`, and its
# ranks get their own copy of each tensor that is not shared already.
in_place_of_fork: ContextVar[bool] = ContextVar("in_place_of_fork", default=False)


def launch_options(keywords: Any) -> Options:
    if in_place_of_fork.get() and not read_inherit():
        keywords = {**keywords, "inherit": True}
    return read_options(keywords)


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
    count_processes: Callable[[], int] | None = None  # if the launcher decides that, and `nprocs` is an estimate
    _step_began: float = field(default_factory=time.perf_counter)

    def run(self) -> Any:
        """Return the results by rank or, without `join`, the supervisor of the running ranks."""
        if self.options.check_into:
            check_file.write_report_and_exit(self.check(), self.options.check_into)
        if self._is_plain_fork:
            return self._fork(self._fork_hazards(self.job))
        if self.start_method != "fork":
            mp_internals.refuse_start_during_import()
        return self._send(reimportable())

    def check(self, load: bool = True) -> Report:
        """Take the same steps without sharing anything or running `fn`, and say how they would end."""
        if self._is_plain_fork:
            return self._fork_hazards(self.job, dry_run=True)
        from spawnsafe._parent import dry_run

        packer = self._packer(reimportable())
        report = dry_run.report(packer, self.nprocs, self.options, load and self.start_method != "fork")
        if not report.ok:
            self._ask_fork_gate(report, dry_run=True)
        elif self._needs_parents_globals({finding.kind for finding in report.conversions}):
            report = dry_run.report(preflight.with_state(packer, self.options, True), self.nprocs, self.options, load)
        report.warnings += self._lost_settings(imports_script=report.main == "imported")
        packer.reductions.clear()
        return dataclasses.replace(report)  # the copy holds no exceptions, and so none of the arguments

    def _send(self, script: Script | None, reductions: dict[Any, Any] | None = None) -> Any:
        """Start ranks that load the job from a payload. They import `script`, or else get its code by value."""
        packer = self._packer(script)
        packer.reductions.update(reductions or {})
        payload, report = preflight.run(packer, self.nprocs, self.options.verbose)
        if report.ok and self._needs_parents_globals(payload.root_notes):
            payload.close()
            payload, report = preflight.run(preflight.with_state(packer, self.options, True), self.nprocs)
            if lost := [finding for finding in report.warnings if finding.kind == "not-inherited"]:
                payload.close()
                report = Report("refused", culprits=lost)
        if not report.ok:
            return self._fall_back(report, packer)
        report.warnings += self._lost_settings(imports_script=script is not None)
        self._log_step("packed", report)
        if self.start_method == "fork":
            report.warnings += self._fork_hazards(None).warnings

        with self._warm_start(packer, report) as warm:
            file = PayloadFile(payload, self.nprocs, self.start_method)
            supervisor = self._start(workers.child_config(file, packer), self.start_method, warm)
        del payload, file
        self._log_step("shipped and started")

        try:
            with supervisor.abort_on_error():
                left_out = supervisor.wait_until_loaded() if self.join else []
        except Exception as error:
            stage = supervisor.cause.stage if supervisor.cause else None
            if stage is Stage.LAUNCH_ON_IMPORT:
                return self._send(None, packer.reductions)
            if stage is not Stage.LOAD:
                raise
            load_error = error
        else:
            self._log_step("loaded")
            packer.reductions.clear()
            report.warnings += findings.left_out(left_out)
            return self._go(supervisor, report)
        from spawnsafe._parent import dry_run

        return self._fall_back(dry_run.explain_load_failure(packer, self.options, load_error), packer, load_error)

    def _fall_back(self, report: Report, packer: Packer, load_error: Exception | None = None) -> Any:
        """Fork, if the gate finds that safe, and otherwise raise the report."""
        packer.reductions.clear()
        to_share = self._ask_fork_gate(report)
        if to_share is None:
            raise findings.refusal(report, load_error, errors.stock_load_error(load_error))
        from spawnsafe._fork.fallback_rank import Fallback

        report.warnings += self._lost_settings(imports_script=packer.receiver.script is not None)
        import_states = self._import_states(packer, report)
        shared_memory.share(to_share.payload.attachments, self.nprocs, "fork")
        return self._fork(dataclasses.replace(report), Fallback(to_share.tensors, self.options.inherit, import_states))

    def _import_states(self, packer: Packer, report: Report) -> dict[int, Any]:
        """Find out, in new processes, what importing the script would set in each rank."""
        from spawnsafe._fork import import_state
        from spawnsafe._parent.torch_supervisor import TorchSupervisor
        from spawnsafe._state.findings import named

        modules = import_state.modules_to_import(self.job.fn, packer.receiver, bool(self.options.inherit))
        if not modules or self.start_method == "fork":
            return {}
        job = Job(import_state.capture, (modules,), {})
        options = dataclasses.replace(self.options, may_fork=False, inherit=Inherit(False), log_dir=None, verbose=False)
        try:
            nprocs = self.count_processes() if self.count_processes else self.nprocs
            return Launch(job, options, TorchSupervisor, nprocs, keep_results=True, group=self.group).run()
        except Exception:
            report.warnings += named("fork-differs", modules)
            return {}

    def _fork(self, report: Report, fallback: Fallback | None = None) -> Any:
        self._log_step("forking", report)
        warn(report)  # before the fork, because forked ranks enter `fn` at once
        config = ForkConfig(self.job, workers.child_setup(), fallback)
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

    def _packer(self, script: Script | None) -> Packer:
        return preflight.job_packer(self.job, script, self.start_method, self.options, in_place_of_fork.get())

    def _lost_settings(self, imports_script: bool) -> list[Finding]:
        if imports_script or self.options.inherit.on is not None or self.start_method == "fork":
            return []
        from spawnsafe._state.findings import lost_settings

        return lost_settings()

    def _needs_parents_globals(self, conversions: set[str]) -> bool:
        """True if only an integration keeps this launch from the fork fallback, whose ranks would see the globals."""
        could_fork = system.HAS_FORK and self.options.may_fork and self.start_method != "fork"
        if not could_fork or self.options.inherit.on is not None or conversions.isdisjoint(INTEGRATION_NOTES):
            return False
        from spawnsafe._fork import gate

        return gate.is_open(self.job._asdict(), self.nprocs)

    def _ask_fork_gate(self, report: Report, dry_run: bool = False) -> ToShare | None:
        if not system.HAS_FORK:
            return None
        from spawnsafe._fork import fallback

        return fallback.decide(report, self.job, self.nprocs, self.options.may_fork, dry_run, in_place_of_fork.get())

    def _fork_hazards(self, inherited: Job | None, dry_run: bool = False) -> Report:
        from spawnsafe._fork import fallback

        return Report("fork", warnings=fallback.hazards(inherited, self.nprocs, dry_run))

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
