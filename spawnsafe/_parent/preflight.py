"""The preflight: one pickling pass, which gives either a payload that can be sent or a report of why not."""

from __future__ import annotations

from typing import Any

from spawnsafe._ipc import limits
from spawnsafe._ipc.protocol import Job
from spawnsafe._options import Options
from spawnsafe._pickling.converter import Destination, labelled
from spawnsafe._pickling.main_script import Script
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import Report


def job_packer(job: Job, script: Script | None, start_method: str, options: Options) -> Packer:
    """Return the packer for the ranks of a launch."""
    root = tuple(map(labelled, Job._fields, job))
    if start_method == "fork":
        return Packer(root, Destination.FORKED_CHILD, ReceiverImports.with_all_names())
    return Packer(root, Destination.CHILD, ReceiverImports(script))


def worker_packer(process: Any, script: Script | None, options: Options) -> Packer:
    """Return the packer for a plain process start."""
    return Packer(labelled("process", process), Destination.CHILD, ReceiverImports(script))


def run(packer: Packer, nprocs: int, verbose: bool = False) -> tuple[Payload, Report]:
    """Pack for a launch. The report of a good pass has only its warnings, unless it is to be `verbose`."""
    payload = packer.pack()
    if payload.culprits:
        return _describe(payload, packer, nprocs)
    if limits.shortages(payload, nprocs):  # pack once more, for the paths of the largest tensors
        payload.close()
        return run_traced(packer, nprocs)
    if not verbose:
        return payload, _with_main(findings.describe_warnings(payload, packer), packer)
    traced, report = run_traced(packer, nprocs)  # only for the report, so that logging changes no byte that is sent
    traced.close()
    return payload, report


def run_traced(packer: Packer, nprocs: int) -> tuple[Payload, Report]:
    """Pack with the tracing pickler, whose report has every path and size."""
    return _describe(packer.pack(trace=True), packer, nprocs)


def _describe(payload: Payload, packer: Packer, nprocs: int) -> tuple[Payload, Report]:
    shortages = [] if payload.culprits else limits.shortages(payload, nprocs)
    if shortages and packer.with_extras and len(payload.segments) > 1:
        return _without_extras(packer, nprocs, payload)
    report = _with_main(findings.describe(payload), packer)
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
        report.warnings += findings.left_out(name for _, name in payload.segments[1:])
    return smaller, report


def _with_main(report: Report, packer: Packer) -> Report:
    report.main = "imported" if packer.receiver.can_import_module("__main__") else "by value"
    return report
