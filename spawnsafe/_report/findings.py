"""Builds a Report from a payload."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from spawnsafe import _plugins
from spawnsafe._pickling.converter import Note, Unsendable
from spawnsafe._pickling.object_path import ObjectPath, StepKind
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.tracing_pickler import PickleFailure
from spawnsafe._report import advice, errors, paths, sizes
from spawnsafe._report.report import Finding, PreflightError, Report, preflight_error

# Paths need the slow pickler. A launch that will run pays for them only up to this size of stream.
_WORTH_A_WALK = 4 << 20
# More than this many findings, whose paths differ only in an index or key, become one.
_FEW = 8
_UNKNOWN_PLACE = "somewhere in the arguments; SPAWNSAFE_LOG=info says where"
_ADVICE = advice.CULPRITS | advice.HAZARDS | advice.WARNINGS


class RawFinding(NamedTuple):
    kind: str
    subject: type
    location: ObjectPath | None
    detail: str = ""
    name: str | None = None


class _Attribute(NamedTuple):
    owner: type
    name: str


def describe(payload: Payload) -> Report:
    """The whole report. Paths and the largest parts are in it if the pass was a careful one."""
    report = Report(culprits=group_findings(map(_culprit, payload.culprits)), warnings=_warnings(payload))
    report.way = "refused" if report.culprits else "spawn"
    # "code" is the inside of a function or class, which has its own entry.
    converted = (note for note in payload.notes if note.kind in advice.CONVERSIONS and note.kind != "code")
    report.conversions = group_findings(map(_noted, converted))
    sizes.add_to(report, payload)
    report._errors = errors.stock_errors(payload)
    return report


def refusal(
    source: Payload | Report, cause: BaseException | None = None, like: BaseException | None = None
) -> PreflightError:
    """Make the error to raise for a payload or report with culprits. What catches stock's error catches it too.

    Its `__cause__` is `cause`, or else the first culprit's own error. `like` is what stock would raise, where
    that is neither. The error also has that one's attributes, such as `errno`.
    """
    report = source if isinstance(source, Report) else describe(source)
    originals = [error for error in (like, cause, *report._errors) if error is not None]
    shortages = (cls for culprit in report.culprits for cls in errors.SHORTAGE_CLASSES.get(culprit.kind, ()))
    refused = preflight_error(report, (*map(type, originals), *shortages))
    if originals:
        errors.copy_attributes(originals[0], refused)
        refused.__cause__ = next(iter([cause] if cause is not None else report._errors), None)
    report._errors = []  # their tracebacks hold the arguments, which a kept report must not keep alive
    return refused


def describe_warnings(payload: Payload, packer: Packer) -> Report:
    """What a launch that goes ahead must say. Usually that is nothing, and costs nothing."""
    worth_saying = any(note.kind in advice.WARNINGS and not note.name for note in payload.notes)
    if worth_saying and payload.tracer is None and payload.stream.tell() < _WORTH_A_WALK:
        payload = packer.pack(trace=True)
        payload.close()
    return Report(warnings=_warnings(payload))


def load_culprits(payload: Payload, failures: list[tuple[int, str]]) -> list[Finding]:
    """Trace failures of a trial load, given by their place in a careful pass's stream, to their objects."""
    marks = payload.tracer.marks if payload.tracer else {}
    locations = [(paths.named_part(marks.get(position)), detail) for position, detail in failures]
    # An object that fails may take its holders with it, so only the innermost is blamed.
    holders: set[ObjectPath] = set()
    for location, _ in locations:
        while location is not None and (location := location.parent) is not None and location not in holders:
            holders.add(location)
    blamed = {location: detail for location, detail in reversed(locations) if location not in holders}
    raw_findings = [
        RawFinding("load-failed", type(location.obj) if location else object, location, detail)
        for location, detail in reversed(blamed.items())
    ]
    doubts = [_culprit(failure) for failure in payload.doubts] if raw_findings else []
    return group_findings([*raw_findings, *doubts])


def finding_without_path(kind: str, path: str, detail: str = "") -> Finding:
    """A finding about something that has no location."""
    return dataclasses.replace(_finding(RawFinding(kind, object, None, detail), {}), path=path, type="")


def left_out(names: Iterable[str]) -> list[Finding]:
    return [finding_without_path("left-out", name) for name in names]


def left_out_in_packing(payload: Payload) -> list[Finding]:
    failures = payload.tracer.left_out if payload.tracer else []
    return group_findings(RawFinding("left-out", failure.subject, failure.location) for failure in failures)


def group_findings(raw_findings: Iterable[RawFinding]) -> list[Finding]:
    alike: dict[object, list[RawFinding]] = {}
    # A class has one `__getstate__`, so the line that we suggest must leave out all that it should.
    to_drop: dict[type, dict[str, None]] = {}
    for raw in raw_findings:
        if (held := _as_attribute(raw.location)) and "{drop}" in _ADVICE.get(raw.kind, ("", ""))[1]:
            to_drop.setdefault(held.owner, {})[held.name] = None
        key = (raw.kind, raw.subject, raw.name, paths.path(raw.location, any_key=True))
        alike.setdefault(key, []).append(raw)
    found = []
    for group in alike.values():
        if len(group) > _FEW or group[0].location is None:
            found.append(dataclasses.replace(_finding(group[0], to_drop), count=len(group)))
        else:
            found += dict.fromkeys(_finding(raw, to_drop) for raw in group)
    return found


def _warnings(payload: Payload) -> list[Finding]:
    noted = group_findings(_noted(note) for note in payload.notes if note.kind in advice.WARNINGS)
    failed = [finding_without_path("plugin-failed", name, errors.detail(e)) for name, e in _plugins.failures.items()]
    return noted + left_out_in_packing(payload) + failed


def _noted(note: Note) -> RawFinding:
    return RawFinding(note.kind, note.subject, None if note.name else note.location, name=note.name)


def _culprit(failure: PickleFailure) -> RawFinding:
    error = failure.error
    kind = error.kind if isinstance(error, Unsendable) else advice.kind_of(failure.subject, error)
    return RawFinding(kind, failure.subject, failure.location, errors.detail(error) if kind == "unpicklable" else "")


def _as_attribute(location: ObjectPath | None) -> _Attribute | None:
    if (
        location is None
        or location.parent is None
        or location.step_kind is not StepKind.ATTRIBUTE
        or not location.key.isidentifier()
    ):
        return None
    return _Attribute(type(location.parent.obj), location.key)


def _finding(raw: RawFinding, to_drop: Mapping[type, Iterable[str]]) -> Finding:
    kind, location, held = raw.kind, raw.location, _as_attribute(raw.location)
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
        path=raw.name or (paths.path(location) if location else _UNKNOWN_PLACE),
        type=paths.type_name(raw.subject),
        reason=reason.format(detail=raw.detail),
        fix=fix.format(name=name, drop=drop, cls=raw.subject.__name__),
    )
