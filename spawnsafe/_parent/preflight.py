"""The preflight: one pickling pass, which gives either a payload that can be sent or a report of why not."""

from __future__ import annotations

from typing import Any

from spawnsafe._base.gc_pause import gc_paused
from spawnsafe._base.options import Options
from spawnsafe._ipc import limits
from spawnsafe._ipc.protocol import Job
from spawnsafe._pickling.converter import labelled
from spawnsafe._pickling.destination import Destination, Start
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._project.main_script import Script
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import Report


def job_packer(job: Job, script: Script | None, start_method: str, options: Options, copies_tensors: bool) -> Packer:
    """Return the packer for the ranks of a launch. `copies_tensors` takes effect only with `inherit`."""
    root = tuple(map(labelled, Job._fields, job))
    if start_method == "fork":
        return Packer(root, Destination.FORKED_CHILD, ReceiverImports.with_all_names())
    packer = Packer(root, Destination.CHILD, ReceiverImports(script))
    return with_state(packer, options, to_ranks=True, copies_tensors=copies_tensors) if options.inherit else packer


def worker_packer(process: Any, script: Script | None, options: Options) -> Packer:
    """Return the packer for a plain process start."""
    packer = Packer(labelled("process", process), Destination.CHILD, ReceiverImports(script))
    return with_state(packer, options, to_ranks=False) if options.inherit else packer


def with_state(packer: Packer, options: Options, to_ranks: bool, copies_tensors: bool = False) -> Packer:
    """Make a packer send this process's state as it is now."""
    with gc_paused():
        from spawnsafe._state.snapshot import Snapshot

        packer.snapshot = Snapshot(options.inherit, to_ranks, copies_tensors)
    packer.start = Start("inherit is on", to_ranks, copies_tensors, options.inherit.packages)
    return packer


def run(packer: Packer, nprocs: int, verbose: bool = False) -> tuple[Payload, Report]:
    """Pack for a launch. The report of a good pass has only its warnings, unless it is to be `verbose`."""
    payload = packer.pack()
    if payload.culprits:
        return _describe(payload, packer, nprocs)
    if limits.shortages(payload, nprocs):  # pack once more, for the paths of the largest tensors
        payload.close()
        return run_traced(packer, nprocs)
    if not verbose:
        return payload, _completed(findings.describe_warnings(payload, packer), payload, packer)
    traced, report = run_traced(packer, nprocs)  # only for the report, so that logging changes no byte that is sent
    traced.close()
    return payload, report


def run_traced(packer: Packer, nprocs: int) -> tuple[Payload, Report]:
    """Pack with the tracing pickler, whose report has every path and size."""
    return _describe(packer.pack(trace=True), packer, nprocs)


def _describe(payload: Payload, packer: Packer, nprocs: int) -> tuple[Payload, Report]:
    shortages = [] if payload.culprits else limits.shortages(payload, nprocs)
    if shortages and packer.with_extras and payload.converter.extras:
        return _without_extras(packer, nprocs, payload)
    report = _completed(findings.describe(payload), payload, packer)
    if shortages:
        report.way, report.culprits = "refused", shortages
    if not report.ok:
        payload.close()
    return payload, report


def _without_extras(packer: Packer, nprocs: int, payload: Payload) -> tuple[Payload, Report]:
    """Pack again without what torch would not have sent, which must never be the reason for a refusal."""
    payload.close()
    packer.with_extras = False
    smaller, report = run_traced(packer, nprocs)
    if report.ok:
        report.warnings += findings.left_out(extra.step.name for extra in payload.converter.extras)
    return smaller, report


def _completed(report: Report, payload: Payload, packer: Packer) -> Report:
    """Add how the script reaches the children, and the state that `inherit` could not bring."""
    if payload.not_inherited:
        from spawnsafe._state.findings import not_inherited

        report.left_behind += not_inherited(payload.not_inherited)
        report.warnings += not_inherited(each for each in payload.not_inherited if each.matters)
    report.main = "imported" if packer.receiver.can_import_module("__main__") else "by value"
    return report
