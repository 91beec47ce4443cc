"""Builds a Report from a payload."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spawnsafe._payload.call import Unsendable
from spawnsafe._payload.converter import Note
from spawnsafe._payload.pack import Packer, Payload
from spawnsafe._payload.trail import Trail, Via
from spawnsafe._payload.walker import Failure
from spawnsafe._preflight import advice, errors, paths, sizes
from spawnsafe._preflight.report import Finding, Report

# Paths need the slow pickler. A launch that will run pays for them only up to this size of stream.
_WORTH_A_WALK = 4 << 20
# More than this many findings, whose paths differ only in an index or key, become one.
_FEW = 8
_UNKNOWN_PLACE = "somewhere in the arguments; SPAWNSAFE_LOG=info says where"
_ADVICE = advice.CULPRITS | advice.HAZARDS | advice.WARNINGS


class Sighting(NamedTuple):
    kind: str
    subject: type
    trail: Trail | None
    detail: str = ""
    name: str | None = None


class _Attribute(NamedTuple):
    owner: type
    name: str


def describe(payload: Payload) -> Report:
    """The whole report. Paths and the largest parts are in it if the pass was a careful one."""
    report = Report(culprits=fold(map(_culprit, payload.culprits)), warnings=_warnings(payload))
    report.way = "refused" if report.culprits else "spawn"
    # "code" is the inside of a function or class, which has its own entry.
    converted = (note for note in payload.notes if note.kind in advice.CONVERSIONS and note.kind != "code")
    report.conversions = fold(map(_noted, converted))
    sizes.add_to(report, payload)
    return report


def describe_warnings(payload: Payload, packer: Packer) -> Report:
    """What a launch that goes ahead must say. Usually that is nothing, and costs nothing."""
    worth_saying = any(note.kind in advice.WARNINGS and not note.name for note in payload.notes)
    if worth_saying and payload.walker is None and payload.stream.tell() < _WORTH_A_WALK:
        payload = packer.pack(careful=True)
        payload.close()
    return Report(warnings=_warnings(payload))


def load_culprits(payload: Payload, failures: list[tuple[int, str]]) -> list[Finding]:
    """Trace failures of a trial load, given by their place in a careful pass's stream, to their objects."""
    marks = payload.walker.marks if payload.walker else {}
    trails = [(paths.named_part(marks.get(position)), detail) for position, detail in failures]
    # An object that fails may take its holders with it, so only the innermost is blamed.
    holders: set[Trail] = set()
    for trail, _ in trails:
        while trail is not None and (trail := trail.parent) is not None and trail not in holders:
            holders.add(trail)
    blamed = {trail: detail for trail, detail in reversed(trails) if trail not in holders}
    sightings = [
        Sighting("load-failed", type(trail.obj) if trail else object, trail, detail)
        for trail, detail in reversed(blamed.items())
    ]
    doubts = [_culprit(failure) for failure in payload.doubts] if sightings else []
    return fold([*sightings, *doubts])


def unplaced(kind: str, path: str, detail: str = "") -> Finding:
    """A finding about something that has no trail."""
    return dataclasses.replace(_finding(Sighting(kind, object, None, detail), {}), path=path, type="")


def left_out(names: Iterable[str]) -> list[Finding]:
    return [unplaced("left-out", name) for name in names]


def left_out_in_packing(payload: Payload) -> list[Finding]:
    failures = payload.walker.left_out if payload.walker else []
    return fold(Sighting("left-out", failure.subject, failure.trail) for failure in failures)


def fold(sightings: Iterable[Sighting]) -> list[Finding]:
    alike: dict[object, list[Sighting]] = {}
    # A class has one `__getstate__`, so the line that we suggest must leave out all that it should.
    to_drop: dict[type, dict[str, None]] = {}
    for sighting in sightings:
        if (held := _as_attribute(sighting.trail)) and "{drop}" in _ADVICE.get(sighting.kind, ("", ""))[1]:
            to_drop.setdefault(held.owner, {})[held.name] = None
        key = (sighting.kind, sighting.subject, sighting.name, paths.path(sighting.trail, any_key=True))
        alike.setdefault(key, []).append(sighting)
    found = []
    for group in alike.values():
        if len(group) > _FEW or group[0].trail is None:
            found.append(dataclasses.replace(_finding(group[0], to_drop), count=len(group)))
        else:
            found += dict.fromkeys(_finding(sighting, to_drop) for sighting in group)
    return found


def _warnings(payload: Payload) -> list[Finding]:
    return fold(_noted(note) for note in payload.notes if note.kind in advice.WARNINGS) + left_out_in_packing(payload)


def _noted(note: Note) -> Sighting:
    return Sighting(note.kind, note.subject, None if note.name else note.trail, name=note.name)


def _culprit(failure: Failure) -> Sighting:
    error = failure.error
    kind = error.kind if isinstance(error, Unsendable) else advice.kind_of(failure.subject, error)
    return Sighting(kind, failure.subject, failure.trail, errors.detail(error) if kind == "unpicklable" else "")


def _as_attribute(trail: Trail | None) -> _Attribute | None:
    if trail is None or trail.parent is None or trail.via is not Via.ATTRIBUTE or not trail.key.isidentifier():
        return None
    return _Attribute(type(trail.parent.obj), trail.key)


def _finding(sighting: Sighting, to_drop: Mapping[type, Iterable[str]]) -> Finding:
    kind, trail, held = sighting.kind, sighting.trail, _as_attribute(sighting.trail)
    reason, fix = _ADVICE.get(kind) or (advice.CONVERSIONS[kind], "")
    name = held.name if held else "value"
    if held:
        dropped = "".join(f", {each!r}: None" for each in itertools.islice(to_drop.get(held.owner, ()), _FEW))
        drop = f"def __getstate__(self): return {{**vars(self){dropped}}}  # in class {held.owner.__name__}"
    else:
        drop = "value = make(settings)  # where it is used; keep only the settings here"
        fix = "\n".join(line for line in fix.splitlines() if "self.{name}" not in line)
    return Finding(
        kind=kind,
        path=sighting.name or (paths.path(trail) if trail else _UNKNOWN_PLACE),
        type=paths.type_name(sighting.subject),
        reason=reason.format(detail=sighting.detail),
        fix=fix.format(name=name, drop=drop, cls=sighting.subject.__name__),
    )
