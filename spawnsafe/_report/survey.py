"""The preflight: one pass, and then either a payload that can be shipped or a report of why not."""

from __future__ import annotations

from typing import Any

from spawnsafe._pickling.converter import Destination, labelled
from spawnsafe._pickling.main_script import Script
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._report import findings, room
from spawnsafe._report.report import Report

ROOTS = ("fn", "args", "kwargs")


def packer_for(job: tuple[Any, ...], script: Script | None, start_method: str) -> Packer:
    root = tuple(map(labelled, ROOTS, job))
    if start_method == "fork":
        return Packer(root, Destination.FORKED_CHILD, ReceiverImports.with_all_names())
    return Packer(root, Destination.CHILD, ReceiverImports(script))


def survey(packer: Packer, nprocs: int, thorough: bool = False) -> tuple[Payload, Report]:
    """A good pass gets a report with only its warnings, unless it is to be `thorough`."""
    payload = packer.pack(trace=thorough)
    shortages = [] if payload.culprits else room.shortages(payload, nprocs)
    if not (thorough or shortages or payload.culprits):
        return payload, findings.describe_warnings(payload, packer)
    if shortages and payload.tracer is None:  # once more, for the paths of the largest tensors
        payload.close()
        return survey(packer, nprocs, thorough=True)
    if shortages and packer.with_extras and len(payload.segments) > 1:
        return _without_extras(packer, nprocs, payload)
    report = findings.describe(payload)
    if shortages:
        report.way, report.culprits = "refused", shortages
    if not report.ok:
        payload.close()
    return payload, report


def _without_extras(packer: Packer, nprocs: int, payload: Payload) -> tuple[Payload, Report]:
    """What torch would not have sent must never be the reason for a refusal."""
    payload.close()
    packer.with_extras = False
    smaller, report = survey(packer, nprocs, thorough=True)
    if report.ok:
        report.warnings += findings.left_out(name for _, name in payload.segments[1:])
    return smaller, report
