"""The public classes that say what spawnsafe found, as data and as text."""

from __future__ import annotations

import dataclasses
import pickle
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any, Literal

from spawnsafe._report import text


@dataclass(frozen=True)
class Finding:
    """One thing worth knowing about one place. It never holds a value.

    Many findings whose paths differ only in an index or key are folded into the first, with their `count`.
    """

    kind: str
    path: str
    type: str = ""
    reason: str = ""
    fix: str = ""
    count: int = 1
    size: int = 0


@dataclass
class Report:
    """Which way a launch goes, and why. True if the launch can run."""

    way: Literal["spawn", "fork", "refused"] = "spawn"
    culprits: list[Finding] = field(default_factory=list)
    fork_blockers: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    conversions: list[Finding] = field(default_factory=list)
    largest_copied: list[Finding] = field(default_factory=list)
    largest_shared: list[Finding] = field(default_factory=list)
    copied_bytes: int = 0
    shared_bytes: int = 0
    left_behind: list[Finding] = field(default_factory=list)
    main: Literal["imported", "by value"] = "imported"

    @property
    def ok(self) -> bool:
        return self.way != "refused"

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """The report as lists, dictionaries, strings and numbers, ready for JSON."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        return text.whole(self)


class PreflightError(pickle.PicklingError):
    """Something can't be sent, so nothing has run. `report` names each culprit and its fix."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        return text.refusal(self.report)


class SpawnSafeWarning(UserWarning):
    """The work goes ahead, but differs from what the code says in a way that may matter."""

    report: Report | None = None


def warn(report: Report) -> None:
    """Give the one warning of a launch, if it has anything to say, from the user's own line."""
    if not (report.warnings or report.culprits):
        return
    warning = SpawnSafeWarning(text.warning(report))
    warning.report = report
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _LAUNCHERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


_LAUNCHERS = ("spawnsafe", "torch", "torch_xla", "multiprocessing")

for _public in (Finding, Report, PreflightError, SpawnSafeWarning):
    _public.__module__ = "spawnsafe"
