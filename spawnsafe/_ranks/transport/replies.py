"""A rank's result or exception, written to a file by value so that it is still good when the rank has gone."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any, NamedTuple

from spawnsafe._pickling import load, parcel
from spawnsafe._pickling.converter import Destination, labelled
from spawnsafe._pickling.pack import Packer
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._ranks.transport import tracebacks
from spawnsafe._report import findings
from spawnsafe._report.report import Finding, PreflightError

_TRAILER = 8


class Reply(NamedTuple):
    value: Any
    warnings: list[Finding]  # of what was left out on the way


def write(path: str, name: str, value: Any) -> None:
    payload = Packer(labelled(name, value), Destination.PARENT, ReceiverImports.with_all_names()).pack()
    if payload.culprits:
        raise PreflightError(findings.describe(payload))
    with open(path, "wb") as file:
        attachments = parcel.write(payload, file, copy_storages=True)
        manifest = pickle.dumps((payload.segments, attachments, findings.left_out_in_packing(payload)))
        file.write(manifest + len(manifest).to_bytes(_TRAILER, "little"))


def read(path: str) -> Reply:
    with open(path, "rb") as file:
        mapped = parcel.open_map(file.fileno())
    length = int.from_bytes(mapped[-_TRAILER:], "little")
    segments, attachments, warnings = pickle.loads(mapped[-_TRAILER - length : -_TRAILER])
    with load.attaching(parcel.resolve(attachments, mapped, copy=True)):
        value, left_out = load.load(mapped, segments)
    return Reply(value, warnings + findings.left_out(left_out))


def write_exception(path: str, error: BaseException) -> None:
    """With its causes if they can travel, else alone, else not at all: the parent has the text anyway."""
    chain = [error]
    while (link := _displayed_before(chain[-1])) is not None and not any(link is seen for seen in chain):
        chain.append(link)
    for errors in (chain, chain[:1]):
        with contextlib.suppress(Exception):
            links = [(e, tracebacks.places(e), e.__cause__ is not None) for e in errors]
            return write(path, "exception", links)
    return None


def read_exception(path: str) -> BaseException | None:
    try:
        earlier = None
        for error, places, caused in reversed(read(path).value):
            # A frozen dataclass refuses the plain way.
            object.__setattr__(error, "__traceback__", tracebacks.rebuild(places))
            object.__setattr__(error, "__cause__" if caused else "__context__", earlier)
            earlier = error
    except Exception:
        return None
    return earlier


def _displayed_before(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__
