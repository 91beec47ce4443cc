"""`spawnsafe check`: run a program up to its first launch."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile

import psutil

from spawnsafe._options import CHECK_VARIABLE
from spawnsafe._ranks.custody import family, mark
from spawnsafe._ranks.supervision import postmortem
from spawnsafe._report import checked
from spawnsafe._report.report import Report

WOULD_RUN, WOULD_NOT_RUN, NO_LAUNCH = 0, 1, 2
# Once it has reported, the program gets this long to run its `finally` blocks and leave.
_TIME_TO_LEAVE = 5.0
# These warnings are about things that stock torch sends in just the same way.
_AS_UNDER_TORCH = ("rebound-global", "proxy-copied", "weak-members-lost")


def main(command: list[str], environment: dict[str, str], strict: bool, as_json: bool) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _leave)
    with tempfile.TemporaryDirectory(prefix="spawnsafe-") as folder:
        path = os.path.join(folder, "report")
        exit_code = _run(command, {**environment, CHECK_VARIABLE: path}, path, sys.stderr if as_json else None)
        report = checked.collect(path)
    if report is None:
        problem = f"the program {postmortem.ending(exit_code) if exit_code else 'ended'} without reaching a launch"
        print(f"spawnsafe check: {problem}", file=sys.stderr)
        if as_json:
            print(json.dumps({"ok": False, "error": problem}))
        return NO_LAUNCH
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if report.ok and strict and _needs_spawnsafe(report):
        print("spawnsafe check --strict: stock torch could not send this", file=sys.stderr)
        return WOULD_NOT_RUN
    return WOULD_RUN if report.ok else WOULD_NOT_RUN


def _leave(number: int, frame: object) -> None:
    """By an exception, so that the program is stopped too."""
    raise SystemExit(128 + number)


def _run(command: list[str], environment: dict[str, str], report: str, stdout: object) -> int:
    token = mark.new()
    program = subprocess.Popen(command, env=environment, stdout=stdout, preexec_fn=lambda: mark.wear(token))  # type: ignore[call-overload]
    handle = psutil.Process(program.pid)
    try:
        while program.poll() is None and not os.path.exists(report):
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(0.1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(_TIME_TO_LEAVE)
    finally:
        family.stop([handle], token, _TIME_TO_LEAVE)
    return program.wait()


def _needs_spawnsafe(report: Report) -> bool:
    if report.way == "fork":
        return bool(report.culprits)
    return bool(report.conversions) or any(warning.kind not in _AS_UNDER_TORCH for warning in report.warnings)
