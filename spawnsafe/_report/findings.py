"""Builds a Report from a payload."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

from spawnsafe._base.inspection import is_storage
from spawnsafe._base.tracebacks import drop_own_frames
from spawnsafe._pickling import plugins
from spawnsafe._pickling.converter import Unsendable
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.tracing_pickler import Part, PickleFailure
from spawnsafe._report import advice, blame, errors, fix_code, paths
from spawnsafe._report.finding import Finding
from spawnsafe._report.report import PreflightError, Report, preflight_error

# Paths need the tracing pickler, which is slow. A launch that will run pays for them only up to this size of stream.
_LARGEST_TO_TRACE = 4 << 20
# More than this many findings, whose paths differ only in an index or key, become one.
_FEW = 8
_LARGEST_SHOWN = 4
_UNKNOWN_PLACE = "somewhere in the arguments; SPAWNSAFE_LOG=info says where"
_ADVICE = advice.CULPRITS | advice.HAZARDS | advice.WARNINGS | advice.LEFT_BEHIND_NOTES
# Like a culprit, these kinds are said of a library's object and not of its private part.
_OF_THE_WHOLE = {*advice.HAZARDS, "idle-primitive", "left-out"}


class RawFinding(NamedTuple):
    """A finding before it is put into words. `name` stands in for the path of something that has no location."""

    kind: str
    subject: type
    location: ObjectPath | None
    detail: str = ""
    name: str | None = None


def describe(payload: Payload) -> Report:
    """Return the whole report. It has paths and the largest parts if the tracing pickler made the payload."""
    report = Report(culprits=culprits(payload.culprits), warnings=_warnings(payload))
    report.way = "refused" if report.culprits else "spawn"
    # "code" is the inside of a function or class, which has its own entry.
    report.conversions = _notes(payload, advice.CONVERSIONS.keys() - {"code"})
    report.left_behind = _notes(payload, advice.LEFT_BEHIND_NOTES)
    _add_sizes(report, payload)
    report._errors = errors.stock_errors(payload)
    return report


def culprits(failures: Iterable[PickleFailure]) -> list[Finding]:
    return group_findings(_culprits(failures))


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
        refused.__cause__ = cause if cause is not None else next(map(drop_own_frames, report._errors), None)
    report._errors = []  # their tracebacks hold the arguments, which a kept report must not keep alive
    return refused


def describe_warnings(payload: Payload, packer: Packer) -> Report:
    """Return a report with only the warnings. If there are any, a small payload is packed again for their paths."""
    worth_saying = any(note.kind in advice.WARNINGS and not note.name for note in payload.notes)
    if worth_saying and payload.tracer is None and payload.stream.tell() < _LARGEST_TO_TRACE:
        payload = packer.pack(trace=True)
        payload.close()
    return Report(warnings=_warnings(payload))


def load_culprits(payload: Payload, failures: list[tuple[int, str]]) -> list[Finding]:
    """Trace failures of a trial load, given by their place in the tracing pickler's stream, to their objects."""
    marks = payload.tracer.marks if payload.tracer else {}
    locations = [(paths.named_part(marks.get(position)), detail) for position, detail in failures]
    # An object that fails may take its holders with it, so only the innermost is blamed.
    holders: set[ObjectPath] = set()
    for location, _ in locations:
        while location is not None and (location := location.parent) is not None and location not in holders:
            holders.add(location)
    blamed = {location: detail for location, detail in reversed(locations) if location not in holders}
    outermost = {location and blame.outermost(location): detail for location, detail in blamed.items()}
    raw_findings = [
        RawFinding("load-failed", type(location.obj) if location else object, location, detail)
        for location, detail in reversed(outermost.items())
    ]
    doubts = _culprits(payload.doubts) if raw_findings else []
    return group_findings([*raw_findings, *doubts])


def finding_without_path(kind: str, path: str, detail: str = "") -> Finding:
    """Return a finding about something that is not in a payload."""
    return dataclasses.replace(_finding(RawFinding(kind, object, None, detail, path), {}), type="")


def left_out(names: Iterable[str]) -> list[Finding]:
    return [finding_without_path("left-out", name) for name in names]


def left_out_in_packing(payload: Payload) -> list[Finding]:
    failures = payload.tracer.left_out if payload.tracer else []
    return group_findings(RawFinding("left-out", failure.subject, failure.location) for failure in failures)


def group_findings(raw_findings: Iterable[RawFinding]) -> list[Finding]:
    """Put findings into words. Many whose paths differ only in an index or key become one, with a count."""
    alike: dict[object, dict[object, RawFinding]] = {}
    # A class has one `__getstate__`, so the line that we suggest must leave out all that it should.
    to_drop: dict[type, dict[str, None]] = {}
    for raw in raw_findings:
        if raw.kind in _OF_THE_WHOLE and raw.location and (outer := blame.outermost(raw.location)) is not raw.location:
            raw = raw._replace(location=outer, subject=type(outer.obj))
        if "{dropped}" in _ADVICE.get(raw.kind, ("", ""))[1] and (attribute := fix_code.users_attribute(raw.location)):
            to_drop.setdefault(attribute.owner, {}).update(dict.fromkeys(attribute.aliases))
        key = (raw.kind, raw.subject, raw.name, paths.path(raw.location, any_key=True))
        alike.setdefault(key, {}).setdefault(raw.location or object(), raw)
    found = []
    for group in (list(by_place.values()) for by_place in alike.values()):
        if len(group) > _FEW or group[0].location is None:
            found.append(dataclasses.replace(_finding(group[0], to_drop), count=len(group)))
        else:
            found += dict.fromkeys(_finding(raw, to_drop) for raw in group)
    return found


def _warnings(payload: Payload) -> list[Finding]:
    failed = [finding_without_path("plugin-failed", name, errors.detail(e)) for name, e in plugins.failures.items()]
    return _notes(payload, advice.WARNINGS) + left_out_in_packing(payload) + failed


def _notes(payload: Payload, kinds: Container[str]) -> list[Finding]:
    notes = (note for note in payload.notes if note.kind in kinds)
    return group_findings(RawFinding(n.kind, n.subject, None if n.name else n.location, name=n.name) for n in notes)


def _culprits(failures: Iterable[PickleFailure]) -> list[RawFinding]:
    """Return one finding for each object to blame, however many of its parts have failed."""
    found: dict[object, RawFinding] = {}
    for location, subject, error in failures:
        kind = error.kind if isinstance(error, Unsendable) else advice.kind_of(subject, error)
        detail = errors.detail(error) if kind == "unpicklable" else getattr(error, "detail", "")
        if kind == "device-tensor" and (location := paths.named_part(location)):
            subject = type(location.obj)
        if location is not None and (outer := blame.outermost(location)) is not location:
            kind = advice.kind_of_whole(type(outer.obj), kind)
            detail = paths.type_name(subject) if kind == "library-object" else detail
            location, subject = outer, type(outer.obj)
        found.setdefault(location or object(), RawFinding(kind, subject, location, detail))
    return list(found.values())


def _finding(raw: RawFinding, to_drop: Mapping[type, Iterable[str]]) -> Finding:
    reason, fix = _ADVICE.get(raw.kind) or (advice.CONVERSIONS[raw.kind], "")
    if advice.PER_PROCESS in fix and raw.location and fix_code.may_be_partly_read(raw.location.obj):
        fix = advice.PARTLY_READ
    fields = {"detail": raw.detail}
    if attribute := fix_code.users_attribute(raw.location) if fix else None:
        fields |= fix_code.for_leaving_out(attribute.owner, to_drop.get(attribute.owner, ()))
        fields |= fix_code.for_wrapping(attribute) if "{made}" in fix else {}
    lines = []
    for line in fix.splitlines():
        with contextlib.suppress(KeyError):
            lines.append(line.format(**fields))
    path = raw.name or (paths.path(raw.location) if raw.location else _UNKNOWN_PLACE)
    return Finding(raw.kind, path, paths.type_name(raw.subject), reason.format(**fields), "\n".join(lines))


def _add_sizes(report: Report, payload: Payload) -> None:
    """Add how many bytes a payload copies and shares, and which objects hold most of them."""
    things = payload.attachments
    buffers = [0, *itertools.accumulate(t.raw().nbytes if type(t) is pickle.PickleBuffer else 0 for t in things)]
    storages = [0, *itertools.accumulate(t.nbytes() if is_storage(t) else 0 for t in things)]
    report.copied_bytes, report.shared_bytes = payload.stream.tell() + buffers[-1], storages[-1]

    def within(totals: list[int], part: Part) -> int:
        return totals[part.attachments.stop] - totals[part.attachments.start]

    parts = payload.tracer.parts if payload.tracer else []
    report.largest_copied = _largest(parts, lambda p: len(p.stream) + within(buffers, p), report.copied_bytes)
    report.largest_shared = _largest(parts, lambda p: within(storages, p), report.shared_bytes)


def _largest(parts: list[Part], size: Callable[[Part], int], total: int) -> list[Finding]:
    """Return the innermost objects that hold a tenth of the total, not counting what an inner one accounts for."""
    chosen: list[tuple[Part, int]] = []
    for part in parts:  # an object comes after all that it holds
        own = size(part) - sum(claimed for inner, claimed in chosen if inner.stream.start >= part.stream.start)
        if own * 10 >= total > 0:
            chosen.append((part, own))
    chosen.sort(key=lambda entry: -entry[1])
    return [_part(part.location, own) for part, own in chosen[:_LARGEST_SHOWN]]


def _part(location: ObjectPath | None, size: int) -> Finding:
    location = paths.named_part(location)
    return Finding("size", paths.path(location), paths.type_name(type(location.obj)) if location else "", size=size)
