"""`spawnsafe check`: run a program up to its first launch."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile

from spawnsafe._base.options import CHECK_VARIABLE
from spawnsafe._ipc import check_file
from spawnsafe._parent import diagnosis
from spawnsafe._parent.process_tree import ProcessTree
from spawnsafe._platform import system
from spawnsafe._report.report import Report

WOULD_RUN, WOULD_NOT_RUN, NO_LAUNCH = 0, 1, 2
# Once it has reported, the program gets this long to run its `finally` blocks and leave.
_TIME_TO_LEAVE = 5.0
# These warnings are about things that stock torch sends in just the same way.
_AS_UNDER_TORCH = ("proxy-copied", "weak-members-lost")


def main(command: list[str], environment: dict[str, str], strict: bool, as_json: bool) -> int:
    system.raise_on_exit_signals()  # so that the program is stopped too
    with tempfile.TemporaryDirectory(prefix="spawnsafe-") as folder:
        path = os.path.join(folder, "report")
        exit_code = _run(command, {**environment, CHECK_VARIABLE: path}, path, sys.stderr if as_json else None)
        report = check_file.read_report(path)
    if report is None:
        problem = f"the program {diagnosis.ending(exit_code) if exit_code else 'ended'} without reaching a launch"
        print(f"spawnsafe check: {problem}", file=sys.stderr)
        if as_json:
            print(json.dumps({"ok": False, "error": problem}))
        return NO_LAUNCH
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    if report.ok and strict and _needs_spawnsafe(report):
        print("spawnsafe check --strict: stock torch could not send this", file=sys.stderr)
        return WOULD_NOT_RUN
    return WOULD_RUN if report.ok else WOULD_NOT_RUN


def _run(command: list[str], environment: dict[str, str], report: str, stdout: object) -> int:
    tree = ProcessTree(os.path.dirname(report), _TIME_TO_LEAVE)
    program = tree.tag.start_program(command, environment, stdout=stdout)
    tree.add(program.pid)
    try:
        while program.poll() is None and not os.path.exists(report):
            with contextlib.suppress(subprocess.TimeoutExpired):
                program.wait(0.1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(_TIME_TO_LEAVE)
    finally:
        tree.stop()
    return program.wait()


def _needs_spawnsafe(report: Report) -> bool:
    if report.way == "fork":
        return bool(report.culprits)
    return bool(report.conversions) or any(warning.kind not in _AS_UNDER_TORCH for warning in report.warnings)
