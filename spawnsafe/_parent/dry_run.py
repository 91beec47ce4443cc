"""Loads copies of the objects in a fresh process. This backs `check`, and finds the object that a rank failed on."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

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
from spawnsafe._report import errors, findings
from spawnsafe._report.finding import Finding
from spawnsafe._report.report import Report
from spawnsafe._state.findings import named
from spawnsafe._state.manifest import Manifest, lacked_by


class _Outcome(NamedTuple):
    culprits: list[Finding]
    failed: Stage | None = None
    manifest: Manifest | None = None


def report(packer: Packer, nprocs: int, options: Options, load: bool) -> tuple[Report, Stage | None]:
    """Return the whole report for a launch and, with `load`, the stage at which a new process fails."""
    _, payload, found = preflight.run_traced(packer, nprocs)
    outcome = _load(payload, packer, options) if found.ok and load else _Outcome([])
    payload.close()
    if outcome.culprits:
        found.way, found.culprits = "refused", outcome.culprits
    if outcome.manifest is not None:
        found.left_behind += named("left-behind", lacked_by(outcome.manifest))
    return found, outcome.failed


def explain_load_failure(packer: Packer, options: Options, error: Exception) -> Report:
    """Return the report for a launch in which a rank failed to load."""
    if packer.destination is Destination.FORKED_CHILD:  # the dry run's process is a spawned one
        packer = Packer(packer.root, Destination.CHILD, ReceiverImports(reimportable()), reductions=packer.reductions)
    found, _ = report(packer, 1, options, load=True)
    if found.ok or found.culprits[0].kind != "load-failed":  # the failure did not come again
        detail = errors.detail(error.__cause__ or error)
        found.way, found.culprits = "refused", [findings.finding_without_path("load-failed", "fn or args", detail)]
    return found


def _load(payload: Payload, packer: Packer, options: Options) -> _Outcome:
    """Load the payload in a new process."""
    semaphores.leave_unchanged(payload.attachments)
    source = workers.child_config(
        PayloadFile(payload, 1, "spawn", is_copied=lambda storage: True), packer, is_trial=True
    )
    supervisor = TorchSupervisor(dataclasses.replace(options, log_dir=None), "spawn")
    try:
        with supervisor.abort_on_error():
            supervisor.start(source, 1, dry_run=True)
            failures = supervisor.wait_until_loaded()
            state = supervisor.status.read_all(Status.STATE).get(0)
            supervisor.finish()
    except Exception as error:
        if supervisor.cause is None:
            raise
        ended = f": it {diagnosis.ending(supervisor.monitor.exit_code(supervisor.cause))}"
        detail = errors.detail(error.__cause__) if error.__cause__ else ended
        return _Outcome(
            [findings.finding_without_path("start-failed", "the trial process", detail)], supervisor.cause.stage
        )
    return _Outcome(findings.load_culprits(payload, failures), Stage.LOAD if failures else None, state)
