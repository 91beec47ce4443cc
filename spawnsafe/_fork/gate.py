"""The fork gate: a safe process and harmless arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spawnsafe._fork import descriptors, process
from spawnsafe._fork.arguments import Inheritance, inheritance
from spawnsafe._payload.trail import Trail
from spawnsafe._preflight import findings
from spawnsafe._preflight.findings import Sighting
from spawnsafe._preflight.report import Finding

_DESCRIPTORS_SHOWN = 3


def blockers(roots: Mapping[str, Any], nprocs: int, asked_for: bool = False) -> tuple[list[Finding], list[Trail]]:
    """Return every reason not to fork, and the tensors to share if there is none."""
    inherited = inheritance(roots)
    found = process.blockers(asked_for)
    if not any(finding.kind == "platform" for finding in found):
        found += process.memory_blockers(nprocs) + _hazards(inherited)
    return found, inherited.tensors


def _hazards(inherited: Inheritance) -> list[Finding]:
    sightings = [Sighting(kind, type(trail.obj), trail) for kind, trail in inherited.hazards]
    hidden = descriptors.unexplained() if inherited.opaque else {}
    if hidden:
        shown = [f"descriptor {number} ({target})" for number, target in hidden.items()]
        detail = ", ".join(shown[:_DESCRIPTORS_SHOWN])
        detail += f" or {len(shown) - _DESCRIPTORS_SHOWN} more" * (len(shown) > _DESCRIPTORS_SHOWN)
        sightings += [Sighting("opaque-object", type(trail.obj), trail, detail) for trail in inherited.opaque]
    return findings.fold(sightings)
