"""Sends a placeholder for what can't travel to a `get_context()` worker. Under fork it would do no harm until used."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from spawnsafe._pickling import reducers
from spawnsafe._pickling.converter import Conversion, Converter, Reduction, first_of
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._pickling.pack import Packer, Payload
from spawnsafe._pickling.tracing_pickler import PickleFailure
from spawnsafe._report import blame, findings, paths
from spawnsafe._report.finding import Finding
from spawnsafe._report.placeholder import Placeholder

# The culprits so far, by type and id. Finding one takes the slow pickler, which later epochs can then do without.
_culprits: dict[type, dict[int, Finding]] = {}
_MOST_KEPT = 100_000
_EXPLANATION = "It arrives as a placeholder, and a worker that uses it fails."


def replace_culprits(payload: Payload) -> list[Finding]:
    """Have later passes send placeholders for a payload's culprits. Return the warnings that say so."""
    if sum(map(len, _culprits.values())) > _MOST_KEPT:
        _culprits.clear()
    grouped = findings.culprits(payload.culprits) if payload.culprits else []
    for failure in payload.culprits:
        if (location := _replaced_part(failure)) is not None:
            alike = (each for each in grouped if each.count > 1 and each.type == paths.type_name(type(location.obj)))
            found = next(alike, None) or findings.culprits([failure])[0]
            _culprits.setdefault(type(location.obj), {})[id(location.obj)] = found
    return [dataclasses.replace(each, reason=f"{each.reason} {_EXPLANATION}") for each in grouped]


def _replaced_part(failure: PickleFailure) -> ObjectPath | None:
    """Return the whole of the library's object that holds a culprit, unless that is the dataset itself."""
    if (location := paths.named_part(failure.location)) is None or location.parent is None:
        return None
    whole = blame.outermost(location)
    dataset = getattr(sys.modules.get("torch.utils.data"), "Dataset", ())
    while issubclass(type(whole.obj), dataset) and whole is not location:
        whole = _step_below(whole, location)
    return whole


def _step_below(holder: ObjectPath, location: ObjectPath) -> ObjectPath:
    while location.parent is not holder and location.parent is not None:
        location = location.parent
    return location


def find_conversion(cls: type, converter: Converter) -> Conversion | None:
    return first_of(_placeholder if cls in _culprits else None, reducers.find_conversion(cls, converter))


def _placeholder(obj: Any, converter: Converter) -> Reduction:
    if (finding := _culprits[type(obj)].get(id(obj))) is not None:
        # The id may be a new object's by now, or the object may have become sendable.
        alone = Packer(obj, converter.destination, converter.receiver, start=converter.start).pack()
        alone.close()
        if alone.culprits:
            return Placeholder, (finding,)
    return NotImplemented
