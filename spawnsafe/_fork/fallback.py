"""The fork gate: decides whether a launch whose objects can't be sent is forked or refused."""

from __future__ import annotations

import dataclasses

from spawnsafe._base.options import Options
from spawnsafe._fork import arguments, descriptors, process
from spawnsafe._fork.fallback_rank import Fallback
from spawnsafe._ipc import limits, shared_memory
from spawnsafe._ipc.protocol import Job
from spawnsafe._pickling.converter import labelled
from spawnsafe._pickling.destination import Destination, Start
from spawnsafe._pickling.pack import Packer
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings, paths
from spawnsafe._report.finding import Finding
from spawnsafe._report.findings import RawFinding
from spawnsafe._report.report import Report

_DESCRIPTORS_SHOWN = 3
# Forking would meet these too.
_NOT_CURED_BY_FORK = ("open-files", "start-failed")
_SWITCHED_OFF = Finding(
    "fork-off", 'fork="never"', reason="The fallback is switched off, by that option or by SPAWNSAFE_FORK."
)
_WITHOUT_STATE = Finding("fork-off", "inherit=False", reason="A forked rank would have the parent's state.")


def decide(report: Report, job: Job, nprocs: int, options: Options, dry_run: bool) -> Fallback | None:
    """Ask the gate about a report with culprits, and record the outcome in the report.

    If the launch is to fork now, share the tensors among its arguments, and return what sets each rank up.
    """
    if any(culprit.kind in _NOT_CURED_BY_FORK for culprit in report.culprits):
        return None
    if not options.may_fork or options.inherit.on is False:
        report.fork_blockers = [_WITHOUT_STATE if options.may_fork else _SWITCHED_OFF]
        return None
    inherited = arguments.search(job._asdict())
    report.fork_blockers = _blockers(inherited, nprocs, False, dry_run) or limits.shortages(nprocs)
    if report.fork_blockers:
        return None
    report.way, report.start = "fork", Start("the ranks are forked").describe()
    report.warnings, report.conversions = [], []  # nothing is converted or left out now
    if dry_run:
        return None
    if not options.replaces_fork:
        # Packing finds the storages of every kind of tensor, sparse and quantized too.
        roots = [labelled(paths.path(location), location.obj) for location in inherited.tensors]
        packer = Packer(roots, Destination.PARENT, ReceiverImports.with_all_names(), with_optional_steps=False)
        shared_memory.share(packer.pack(trace=True).attachments, nprocs, "fork")
    return Fallback(options.inherit.packages)


def hazards(job: Job | None, nprocs: int, dry_run: bool) -> list[Finding]:
    """Return the warnings for when the user has asked for fork. Without a job, the arguments are not inherited."""
    found = _blockers(arguments.search(job._asdict()) if job else None, nprocs, True, dry_run)
    # An opaque object is only a lack of evidence, and the user has already decided.
    worth_saying = (finding for finding in found if finding.kind not in ("opaque-object", "platform"))
    return [dataclasses.replace(f, reason=f"A hazard for start_method='fork'. {f.reason}") for f in worth_saying]


def _blockers(inherited: arguments.Inherited | None, nprocs: int, asked_for: bool, dry_run: bool) -> list[Finding]:
    """Return every reason not to fork, in this process and in what the ranks would inherit through the arguments."""
    found = process.blockers(asked_for, dry_run)
    if inherited is None or any(finding.kind == "platform" for finding in found):
        return found
    raw_findings = [RawFinding(kind, type(location.obj), location) for kind, location in inherited.hazards]
    if inherited.opaque and (hidden := descriptors.unexplained(inherited.files)):
        shown = [f"descriptor {number} ({target})" for number, target in hidden.items()]
        detail = ", ".join(shown[:_DESCRIPTORS_SHOWN])
        detail += f" or {len(shown) - _DESCRIPTORS_SHOWN} more" * (len(shown) > _DESCRIPTORS_SHOWN)
        raw_findings += [RawFinding("opaque-object", type(each.obj), each, detail) for each in inherited.opaque]
    return found + process.memory_blockers(nprocs) + findings.group_findings(raw_findings)
