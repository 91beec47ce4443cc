"""The data that a report is made of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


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
class ReportFields:
    """The data of a `Report`."""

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
    # Which start the children get, torch's or fork's, and why.
    start: str = ""
