"""The fork gate: lists the reasons, in this process and in the arguments, why a fork would not be safe."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spawnsafe._fork import arguments, descriptors, process
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._report import findings
from spawnsafe._report.finding import Finding
from spawnsafe._report.findings import RawFinding

_DESCRIPTORS_SHOWN = 3


def blockers(
    roots: Mapping[str, Any], nprocs: int, asked_for: bool = False, dry_run: bool = False
) -> tuple[list[Finding], list[ObjectPath]]:
    """Return every reason not to fork, and the tensors to share if there is none."""
    inherited = arguments.search(roots)
    found = process.blockers(asked_for, dry_run)
    if not any(finding.kind == "platform" for finding in found):
        found += process.memory_blockers(nprocs) + _hazards(inherited)
    return found, inherited.tensors


def is_open(roots: Mapping[str, Any], nprocs: int) -> bool:
    """True if nothing speaks against a fork. The arguments are searched last, because that can take long."""
    return not (process.blockers(dry_run=True) or process.memory_blockers(nprocs) or _hazards(arguments.search(roots)))


def _hazards(inherited: arguments.Inherited) -> list[Finding]:
    raw_findings = [RawFinding(kind, type(location.obj), location) for kind, location in inherited.hazards]
    hidden = descriptors.unexplained(inherited.files) if inherited.opaque else {}
    if hidden:
        shown = [f"descriptor {number} ({target})" for number, target in hidden.items()]
        detail = ", ".join(shown[:_DESCRIPTORS_SHOWN])
        detail += f" or {len(shown) - _DESCRIPTORS_SHOWN} more" * (len(shown) > _DESCRIPTORS_SHOWN)
        raw_findings += [
            RawFinding("opaque-object", type(location.obj), location, detail) for location in inherited.opaque
        ]
    return findings.group_findings(raw_findings)
