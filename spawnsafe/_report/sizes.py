"""Finds how many bytes a payload copies and shares, and which objects hold most of them."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable
from typing import Any

from spawnsafe._base.inspection import is_storage
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._pickling.pack import Payload
from spawnsafe._pickling.tracing_pickler import Part
from spawnsafe._report import paths
from spawnsafe._report.finding import Finding
from spawnsafe._report.report import Report

_SHOWN = 4


def add_to(report: Report, payload: Payload) -> None:
    buffers = _running_total(payload, lambda thing: thing.raw().nbytes if type(thing) is pickle.PickleBuffer else 0)
    storages = _running_total(payload, lambda thing: thing.nbytes() if is_storage(thing) else 0)
    report.copied_bytes, report.shared_bytes = payload.stream.tell() + buffers[-1], storages[-1]

    def within(totals: list[int], part: Part) -> int:
        return totals[part.attachments.stop] - totals[part.attachments.start]

    parts = payload.tracer.parts if payload.tracer else []
    report.largest_copied = _largest(parts, lambda p: len(p.stream) + within(buffers, p), report.copied_bytes)
    report.largest_shared = _largest(parts, lambda p: within(storages, p), report.shared_bytes)


def _running_total(payload: Payload, size: Callable[[Any], int]) -> list[int]:
    return [0, *itertools.accumulate(map(size, payload.attachments))]


def _largest(parts: list[Part], size: Callable[[Part], int], total: int) -> list[Finding]:
    """Return the innermost objects that hold a tenth of the total, not counting what an inner one accounts for."""
    chosen: list[tuple[Part, int]] = []
    for part in parts:  # an object comes after all that it holds
        own = size(part) - sum(claimed for inner, claimed in chosen if inner.stream.start >= part.stream.start)
        if own * 10 >= total > 0:
            chosen.append((part, own))
    chosen.sort(key=lambda entry: -entry[1])
    return [_part(part.location, own) for part, own in chosen[:_SHOWN]]


def _part(location: ObjectPath | None, size: int) -> Finding:
    location = paths.named_part(location)
    return Finding("size", paths.path(location), paths.type_name(type(location.obj)) if location else "", size=size)
