"""`spawnsafe check`: run a program up to its first launch, or to the first start of a DataLoader's workers."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile

from spawnsafe._base.options import CHECK_VARIABLE
from spawnsafe._ipc import check_file
from spawnsafe._parent import diagnosis, preflight
from spawnsafe._parent.process_tree import ProcessTree
from spawnsafe._platform import system
from spawnsafe._report.report import Report

WOULD_RUN, WOULD_NOT_RUN, NO_LAUNCH = 0, 1, 2
# Once it has reported, the program gets this long to run its `finally` blocks and leave.
_TIME_TO_LEAVE = 5.0


def main(command: list[str], environment: dict[str, str], strict: bool, as_json: bool) -> int:
    system.raise_on_exit_signals()  # so that the program is stopped too
    with tempfile.TemporaryDirectory(prefix="spawnsafe-") as folder:
        path = os.path.join(folder, "report")
        exit_code = _run(command, {**environment, CHECK_VARIABLE: path}, path, sys.stderr if as_json else None)
        launch, loaders = check_file.read_reports(path)
        has_failed = bool(exit_code) and not os.path.exists(path)
    if has_failed or (launch is None and not loaders):
        ending = diagnosis.ending(exit_code) if exit_code else "ended"
        problem = f"the program {ending} without reaching a launch or starting a DataLoader's workers"
        print(f"spawnsafe check: {problem}", file=sys.stderr)
        if as_json:
            print(json.dumps({"ok": False, "error": problem}))
        return NO_LAUNCH
    launches = [] if launch is None else [launch]
    ok = all(launches) and all(loader.ok for loader in loaders)
    if as_json:
        listed = [
            {**each.report.to_dict(), "ok": each.ok, "place": each.place, "context": each.context} for each in loaders
        ]
        print(json.dumps({**({} if launch is None else launch.to_dict()), "ok": ok, "loaders": listed}, indent=2))
    else:
        print(*launches, *dict.fromkeys(map(_describe, loaders)), sep="\n\n")
    if ok and strict and any(map(_needs_spawnsafe, [*launches, *(loader.report for loader in loaders)])):
        print("spawnsafe check --strict: stock torch could not send this", file=sys.stderr)
        return WOULD_NOT_RUN
    return WOULD_RUN if ok else WOULD_NOT_RUN


def _describe(loader: check_file.LoaderReport) -> str:
    heading = f"The DataLoader at {loader.place} uses {loader.context}."
    if loader.context == "fork":
        heading += " Nothing is sent here, but with the default of macOS, Windows and Python 3.14:"
    return f"{heading}\n{loader.report}".replace("The launch can run", "Its workers can start").replace(
        "The ranks", "The workers"
    )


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
    if report.way != "spawn":
        return bool(report.culprits)
    torchs_start_fails = report.start.startswith("fork's") and not report.start.endswith(preflight.ASKED_FOR)
    return torchs_start_fails or bool(report.conversions or report.warnings)
