"""The fork gate: a safe process and harmless arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spawnsafe._fork import descriptors, process
from spawnsafe._fork.arguments import Inheritance, inheritance
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._report import findings
from spawnsafe._report.findings import RawFinding
from spawnsafe._report.report import Finding

_DESCRIPTORS_SHOWN = 3


def blockers(roots: Mapping[str, Any], nprocs: int, asked_for: bool = False) -> tuple[list[Finding], list[ObjectPath]]:
    """Return every reason not to fork, and the tensors to share if there is none."""
    inherited = inheritance(roots)
    found = process.blockers(asked_for)
    if not any(finding.kind == "platform" for finding in found):
        found += process.memory_blockers(nprocs) + _hazards(inherited)
    return found, inherited.tensors


def _hazards(inherited: Inheritance) -> list[Finding]:
    raw_findings = [RawFinding(kind, type(location.obj), location) for kind, location in inherited.hazards]
    hidden = descriptors.unexplained() if inherited.opaque else {}
    if hidden:
        shown = [f"descriptor {number} ({target})" for number, target in hidden.items()]
        detail = ", ".join(shown[:_DESCRIPTORS_SHOWN])
        detail += f" or {len(shown) - _DESCRIPTORS_SHOWN} more" * (len(shown) > _DESCRIPTORS_SHOWN)
        raw_findings += [
            RawFinding("opaque-object", type(location.obj), location, detail) for location in inherited.opaque
        ]
    return findings.group_findings(raw_findings)
