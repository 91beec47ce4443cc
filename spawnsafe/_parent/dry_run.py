"""Loads copies of the objects in a fresh process. This backs `check`, and finds the object that a rank failed on."""

from __future__ import annotations

import contextlib
import dataclasses

from spawnsafe._base.options import Options
from spawnsafe._ipc.payload_file import PayloadFile
from spawnsafe._ipc.protocol import Stage, Status
from spawnsafe._parent import diagnosis, preflight, workers
from spawnsafe._parent.torch_supervisor import TorchSupervisor
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.reducers import semaphores
from spawnsafe._project.main_script import reimportable
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import advice, errors, findings
from spawnsafe._report.report import Report
from spawnsafe._state.findings import named
from spawnsafe._state.manifest import lacked_by


def check(request: preflight.Request, load: bool) -> Report:
    """Return the whole report for what a request would send. With `load`, find what fails only in a new process."""
    packer, payload, brief = preflight.prepare(request)
    payload.close()
    if not brief.ok:
        return brief
    report, failed = _trace(packer, request.nprocs, request.options, load)
    if again := request.second_attempt(packer, failed):
        return check(again, load)
    # Only the pass that has put placeholders in knows what they stand for.
    report.warnings += [each for each in brief.warnings if each.kind in advice.CULPRITS]
    return report


def explain_load_failure(packer: Packer, options: Options, error: Exception) -> Report:
    """Return the report for a launch in which a rank failed to load."""
    if packer.destination is Destination.FORKED_CHILD:  # the dry run's process is a spawned one
        packer = Packer(packer.root, Destination.CHILD, ReceiverImports(reimportable()), reductions=packer.reductions)
    found, _ = _trace(packer, 1, options, load=True)
    if found.ok or found.culprits[0].kind != "load-failed":  # the failure did not come again
        detail = errors.detail(error.__cause__ or error)
        found.way, found.culprits = "refused", [findings.finding_without_path("load-failed", "fn or args", detail)]
    return found


def _trace(packer: Packer, nprocs: int, options: Options, load: bool) -> tuple[Report, Stage | None]:
    """Return a report with every path and size and, with `load`, the stage at which a new process fails."""
    with contextlib.closing(packer.pack(trace=True)) as payload:
        report = preflight.describe(payload, packer, nprocs)
        failed = _load(payload, packer, options, report) if report.ok and load else None
    if report.culprits:
        report.way = "refused"
    return report, failed


def _load(payload: Payload, packer: Packer, options: Options, report: Report) -> Stage | None:
    """Load the payload in a new process, add what that shows to the report, and return the stage of a failure."""
    semaphores.leave_unchanged(payload.attachments)
    file = PayloadFile(payload, 1, "spawn", is_copied=lambda storage: True)
    source = workers.child_config(file, packer, is_trial=True)
    supervisor = TorchSupervisor(dataclasses.replace(options, log_dir=None), "spawn")
    try:
        with supervisor.abort_on_error():
            supervisor.start(source, 1, dry_run=True)
            failures = supervisor.wait_until_loaded()
            if manifest := supervisor.status.read_all(Status.STATE).get(0):
                report.left_behind += named("left-behind", lacked_by(manifest))
            supervisor.finish()
    except Exception as error:
        if supervisor.cause is None:
            raise
        ended = f": it {diagnosis.ending(supervisor.monitor.exit_code(supervisor.cause))}"
        detail = errors.detail(error.__cause__) if error.__cause__ else ended
        report.culprits = [findings.finding_without_path("start-failed", "the trial process", detail)]
        return supervisor.cause.stage
    report.culprits = findings.load_culprits(payload, failures)
    return Stage.LOAD if failures else None
