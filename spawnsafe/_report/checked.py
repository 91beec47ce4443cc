"""How a program under `spawnsafe check` hands its first launch's report to the command."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import NoReturn

from spawnsafe._options import CHECK_VARIABLE
from spawnsafe._report.report import Report


def hand_in(report: Report, path: str) -> NoReturn:
    if not os.path.exists(path):  # a program that catches SystemExit may launch again
        draft = Path(f"{path}.{os.getpid()}")
        draft.write_bytes(pickle.dumps(report))
        draft.replace(path)
    raise SystemExit(0)


def nothing_to_send() -> None:
    """Call before `fn` is run in this very process. Under `spawnsafe check`, that is the launch."""
    if path := os.environ.get(CHECK_VARIABLE):
        hand_in(Report(), path)


def collect(path: str) -> Report | None:
    return pickle.loads(Path(path).read_bytes()) if os.path.exists(path) else None
