"""Stands in a child for an object that could not be sent, and reports that object if the child uses it."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from spawnsafe._report.finding import Finding
from spawnsafe._report.report import PreflightError, Report
from spawnsafe._upstream import mp_internals

# These look at every object that passes through them, which is no use of it.
_INSPECTING_MODULES = ("spawnsafe.", "torch.nn.", "torch.utils.data.graph", "multiprocessing.reduction", "copy")
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_USES = """
    bool len iter next aiter anext await call enter exit aenter aexit getitem setitem delitem contains reversed setattr
    delattr str bytes format fspath int float index neg pos abs invert eq ne lt le gt ge
"""


# The first use that nobody has been told of. A bare `except` or a thread's end may have swallowed its error.
_unreported: list[PlaceholderUsed] = []


def raise_if_used(is_reported: bool = True) -> None:
    """Call this before a child's work reaches its parent. Say whether the error will reach it instead."""
    if _unreported:
        raise _unreported.pop() if is_reported else _unreported[0]


def was_used() -> bool:
    return bool(_unreported)


class PlaceholderUsed(BaseException):
    """A child has used what could not be sent. As an Exception, a dataset that skips bad samples would hide it."""

    def __new__(cls, report: Report | str) -> Any:
        # A DataLoader raises its worker's error in the parent by calling the class with the traceback.
        return _UsedInWorker(report) if isinstance(report, str) else super().__new__(cls, report)

    def __str__(self) -> str:
        return f"this process has used what could not be sent to it.\n{PreflightError(self.args[0])}"

    def __reduce__(self) -> tuple[Any, ...]:
        return PreflightError, self.args


class _UsedInWorker(PreflightError):
    def __init__(self, text: str) -> None:
        self.args, self.report = (text,), Report("refused")

    def __str__(self) -> str:
        return self.args[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _UsedInWorker, self.args


class Placeholder:
    __slots__ = ("__weakref__", "_finding")

    def __init__(self, finding: Finding) -> None:
        object.__setattr__(self, "_finding", finding)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__reduce_ex__", "__reduce__") or _is_inspection():
            return object.__getattribute__(self, name)
        _report_use(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Placeholder, (object.__getattribute__(self, "_finding"),)

    def __repr__(self) -> str:
        return f"<placeholder for {object.__getattribute__(self, '_finding').path}, which could not be sent>"


def _is_inspection() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("abc", "inspect"):  # they only pass on a question
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_INSPECTING_MODULES)


def _report_use(placeholder: Placeholder, *args: Any, **kwargs: Any) -> NoReturn:
    mp_internals.let_worker_loops_catch(PlaceholderUsed)
    error = PlaceholderUsed(Report("refused", culprits=[object.__getattribute__(placeholder, "_finding")]))
    _unreported[:] = _unreported or [error]
    raise error


for _name in (*_USES.split(), *(f"{side}{name}" for name in _OPERATORS.split() for side in ("", "r"))):
    setattr(Placeholder, f"__{_name}__", _report_use)
