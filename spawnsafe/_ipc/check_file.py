"""The files in which a program under `spawnsafe check` leaves its reports for the command."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from spawnsafe._base.options import CHECK_VARIABLE
from spawnsafe._report.report import Report

before_report: list[Callable[[], None]] = []


class LoaderReport(NamedTuple):
    place: str  # where the DataLoader was made
    context: str  # a start method, or "get_context()"
    report: Report  # if the workers are forked, of what spawning them would do

    @property
    def ok(self) -> bool:
        return self.report.ok or self.context == "fork"


def write_report_and_exit(launch: Report | None, path: str) -> NoReturn:
    """End the check, at a launch or else at a DataLoader."""
    if not os.path.exists(path):  # a program that catches SystemExit may launch again
        for finish in before_report:
            finish()
        _write(launch, path)
    raise SystemExit(0)


def write_loader_reports(reports: list[LoaderReport], path: str) -> None:
    _write(reports, f"{path}-loaders")


def exit_if_checking() -> None:
    """Under `spawnsafe check`, report a launch that sends nothing. Call this before `fn` runs in this very process."""
    if path := os.environ.get(CHECK_VARIABLE):
        write_report_and_exit(Report(), path)


def read_reports(path: str) -> tuple[Report | None, list[LoaderReport]]:
    return _read(path), _read(f"{path}-loaders") or []


def _write(content: object, path: str) -> None:
    draft = Path(f"{path}.{os.getpid()}")
    draft.write_bytes(pickle.dumps(content))
    draft.replace(path)


def _read(path: str) -> Any:
    return pickle.loads(Path(path).read_bytes()) if os.path.exists(path) else None
