"""What SPAWNSAFE_LOG=info prints."""

from __future__ import annotations

import sys
import time

from spawnsafe._report.report import Report


class Progress:
    def __init__(self, verbose: bool) -> None:
        self._verbose, self._since = verbose, time.perf_counter()

    def step(self, done: str, report: Report | None = None) -> None:
        if self._verbose:
            details = "" if report is None else f"\n{report}"
            print(f"spawnsafe: {done} ({time.perf_counter() - self._since:.3f} s){details}", file=sys.stderr)
            self._since = time.perf_counter()
