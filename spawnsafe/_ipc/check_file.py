"""The file in which a program under `spawnsafe check` leaves its first launch's report for the command."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import NoReturn

from spawnsafe._base.options import CHECK_VARIABLE
from spawnsafe._report.report import Report


def write_report_and_exit(report: Report, path: str) -> NoReturn:
    if not os.path.exists(path):  # a program that catches SystemExit may launch again
        draft = Path(f"{path}.{os.getpid()}")
        draft.write_bytes(pickle.dumps(report))
        draft.replace(path)
    raise SystemExit(0)


def exit_if_checking() -> None:
    """Under `spawnsafe check`, report a launch that sends nothing. Call this before `fn` runs in this very process."""
    if path := os.environ.get(CHECK_VARIABLE):
        write_report_and_exit(Report(), path)


def read_report(path: str) -> Report | None:
    return pickle.loads(Path(path).read_bytes()) if os.path.exists(path) else None
