"""The way of a launch.

(fn, args) -> pack -> ship -> every rank loads and reports -> go -> supervise -> results
                |                      |
                +------ culprits <-----+ -> fork gate -> fork, or PreflightError
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from spawnsafe._fork import fallback
from spawnsafe._options import Options
from spawnsafe._pickling.main_script import Script, reimportable
from spawnsafe._ranks import trial
from spawnsafe._ranks.inside import below
from spawnsafe._ranks.inside.orders import Job, Orders
from spawnsafe._ranks.supervision import unattended
from spawnsafe._ranks.supervision.supervisor import Supervisor
from spawnsafe._ranks.transport.failure import Stage
from spawnsafe._ranks.transport.shipment import Shipment, share
from spawnsafe._ranks.warm.client import Helper, helper_if
from spawnsafe._report import checked, findings
from spawnsafe._report.progress import Progress
from spawnsafe._report.report import PreflightError, Report, warn
from spawnsafe._report.survey import packer_for, survey
from spawnsafe._upstream import mp_internals


@dataclass
class Launch:
    job: Job
    options: Options
    make_ranks: Callable[..., Supervisor]
    nprocs: int
    start_method: str = "spawn"
    join: bool = True
    keep_results: bool = False
    pickles_under_fork: bool = False  # as `xmp.spawn` does

    def run(self) -> Any:
        """Return the results by rank or, without `join`, the supervisor of the running ranks."""
        if self.options.check_into:
            checked.hand_in(self.check(), self.options.check_into)
        if self._inherits:
            return self._fork(self._hazards(), look_spawned=None)
        if self.start_method != "fork":
            mp_internals.refuse_start_during_import()
        return self._send(reimportable())

    def _send(self, script: Script | None) -> Any:
        progress = Progress(self.options.verbose)
        packer = packer_for(self.job, script, self.start_method)
        payload, report = survey(packer, self.nprocs, thorough=self.options.verbose)
        if not report.ok:
            return self._fall_back(report)
        progress.step("packed", report)
        below.children = packer.receiver

        with helper_if(self.options.warm and self.start_method == "spawn", packer.receiver, report) as helper:
            shipment = Shipment(payload, self.nprocs, self.start_method)
            if self.start_method == "fork":
                report.warnings += fallback.hazards(None, self.nprocs)
            ranks = self._start(Orders(shipment, packer.receiver.script_import()), self.start_method, helper)
        del payload, shipment
        progress.step("shipped and started")

        try:
            with ranks.attended():
                left_out = ranks.wait_until_loaded() if self.join else []
        except Exception as error:
            stage = ranks.cause.stage if ranks.cause else None
            if stage is Stage.LAUNCH_ON_IMPORT:
                return self._send(None)
            if stage is not Stage.LOAD:
                raise
            failed = error
        else:
            progress.step("loaded")
            report.warnings += findings.left_out(left_out)
            return self._go(ranks, report)
        return self._fall_back(trial.trace(packer, self.options, failed), cause=failed)

    def _fall_back(self, report: Report, cause: Exception | None = None) -> Any:
        tensors = fallback.decide(report, self.job, self.nprocs, self.options.may_fork)
        if tensors is None:
            raise PreflightError(report) from cause
        share(tensors.payload, self.nprocs, "fork")
        return self._fork(report, look_spawned=tensors.tensors)

    def _fork(self, report: Report, look_spawned: list[Any] | None) -> Any:
        Progress(self.options.verbose).step("forking", report)
        warn(report)  # before the fork: these ranks wait for nobody
        return self._go(self._start(Orders(self.job, look_spawned=look_spawned), "fork"), Report())

    def _start(self, orders: Orders, start_method: str, helper: Helper | None = None) -> Supervisor:
        unattended.release_finished()
        orders = dataclasses.replace(orders, keep_results=self.keep_results)
        ranks = self.make_ranks(orders, self.options, start_method, helper)
        with ranks.attended():
            ranks.start()
        return ranks

    def _go(self, ranks: Supervisor, report: Report) -> Any:
        with ranks.attended():
            warn(report)
            return ranks.finish() if self.join else ranks

    @property
    def _inherits(self) -> bool:
        """Whether the user has asked for a fork that sends nothing."""
        return self.start_method == "fork" and not self.pickles_under_fork

    def _hazards(self) -> Report:
        return Report("fork", warnings=fallback.hazards(self.job, self.nprocs))

    def check(self, load: bool = True) -> Report:
        """Go the same way without sharing anything or running `fn`, and say how it would end."""
        if self._inherits:
            return self._hazards()
        packer = packer_for(self.job, reimportable(), self.start_method)
        report = trial.rehearse(packer, self.nprocs, self.options, load and self.start_method != "fork")
        if not report.ok:
            fallback.decide(report, self.job, self.nprocs, self.options.may_fork)
        return report
