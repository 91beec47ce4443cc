"""Decides whether a launch whose objects can't be sent is forked or refused."""

from __future__ import annotations

import dataclasses

from spawnsafe._base.options import Options
from spawnsafe._fork import gate, process
from spawnsafe._ipc import limits
from spawnsafe._ipc.protocol import Job
from spawnsafe._pickling.converter import labelled
from spawnsafe._pickling.destination import Destination, Start
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import paths
from spawnsafe._report.finding import Finding
from spawnsafe._report.report import Report

# Forking would meet these too.
_NOT_CURED_BY_FORK = ("open-files", "start-failed")
_SWITCHED_OFF = Finding(
    "fork-off", 'fork="never"', reason="The fallback is switched off, by that option or by SPAWNSAFE_FORK."
)
_WITHOUT_STATE = Finding("fork-off", "inherit=False", reason="A forked rank would have the parent's state.")


def decide(report: Report, job: Job, nprocs: int, options: Options, dry_run: bool) -> Payload | None:
    """Ask the gate about a report with culprits, and record the outcome in the report.

    If the launch may fork, return a payload whose attachments are the storages that the ranks are to share.
    """
    if any(culprit.kind in _NOT_CURED_BY_FORK for culprit in report.culprits):
        return None
    if not options.may_fork or options.inherit.on is False:
        report.fork_blockers = [_WITHOUT_STATE if options.may_fork else _SWITCHED_OFF]
        return None
    report.fork_blockers, found = gate.blockers(job._asdict(), nprocs, dry_run=dry_run)
    if report.fork_blockers:
        return None
    found = [] if options.replaces_fork else found
    # Packing finds the storages of every kind of tensor, sparse and quantized too.
    roots = [labelled(paths.path(location), location.obj) for location in found]
    receiver = ReceiverImports.with_all_names()
    payload = Packer(roots, Destination.PARENT, receiver, with_optional_steps=False).pack(trace=True)
    report.fork_blockers = limits.shortages(nprocs)
    if report.fork_blockers:
        return None
    report.way, report.start = "fork", Start("the ranks are forked").describe()
    report.warnings, report.conversions = [], []  # nothing is converted or left out now
    return payload


def hazards(job: Job | None, nprocs: int, dry_run: bool) -> list[Finding]:
    """Return the warnings for when the user has asked for fork. Without a job, the arguments are not inherited."""
    if job is None:
        found = process.blockers(asked_for=True, dry_run=dry_run)
    else:
        found, _ = gate.blockers(job._asdict(), nprocs, asked_for=True, dry_run=dry_run)
    # An opaque object is only a lack of evidence, and the user has already decided.
    worth_saying = (finding for finding in found if finding.kind not in ("opaque-object", "platform"))
    return [dataclasses.replace(f, reason=f"A hazard for start_method='fork'. {f.reason}") for f in worth_saying]
