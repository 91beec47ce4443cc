"""The public classes that say what spawnsafe found, as data and as text."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from spawnsafe._report import text
from spawnsafe._report.finding import Finding, ReportFields


@dataclass
class Report(ReportFields):
    """Which way a launch goes, and why. True if the launch can run."""

    def __post_init__(self) -> None:
        # What plain pickle raises for the culprits. Errors may hold values, so this is no field and is never copied.
        self._errors: list[BaseException] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_errors": []}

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
    """Something can't be sent, so nothing has run. `report` names each culprit and its fix.

    It is also an instance of the class that is raised without spawnsafe, such as TypeError.
    """

    _stock_classes: tuple[type, ...] = ()

    def __init__(self, report: Report) -> None:
        self.args, self.report = (report,), report

    def __str__(self) -> str:
        return text.refusal(self.report)

    def __reduce__(self) -> tuple[Any, ...]:
        classes = tuple(next(filter(_can_pickle, cls.__mro__)) for cls in self._stock_classes)
        state = {name: value for name, value in vars(self).items() if _can_pickle(value)}
        return preflight_error, (self.report, classes), state


def preflight_error(report: Report, stock_classes: tuple[type, ...]) -> PreflightError:
    """Make a PreflightError that is also an instance of these classes, as far as Python can combine them."""
    error = PreflightError(report)
    for wanted in stock_classes:
        for cls in wanted.__mro__:
            if isinstance(error, cls):
                break
            with contextlib.suppress(Exception):  # the class is final, or its layout conflicts with an earlier one
                combined = _combined_class((*(c for c in error._stock_classes if not issubclass(cls, c)), cls))
                native: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
                error = (OSError if issubclass(combined, OSError) else native).__new__(combined)
                PreflightError.__init__(error, report)
                break
    return error


@functools.lru_cache(maxsize=64)
def _combined_class(stock_classes: tuple[type, ...]) -> type[PreflightError]:
    namespace = {"__module__": "spawnsafe", "__doc__": PreflightError.__doc__, "_stock_classes": stock_classes}
    return type("PreflightError", (PreflightError, *stock_classes), namespace)


def _can_pickle(obj: object) -> bool:
    try:
        pickle.dumps(obj)
    except Exception:
        return False
    return True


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


_LAUNCHERS = ("spawnsafe", "torch", "torch_xla", "multiprocessing", "contextlib")

for _public in (Finding, Report, PreflightError, SpawnSafeWarning):
    _public.__module__ = "spawnsafe"
