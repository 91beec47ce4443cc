"""Put a launcher through 27 faults, and count those that end cleanly. Linux only.

    python scripts/drills.py                  # torch's spawn, then spawnsafe's
    python scripts/drills.py --launcher spawnsafe segfault killed

A drill is clean if the parent ends within 15 s of the fault, the true cause shows, and no process or
/dev/shm file is there 12 s later. It is spotless if no temporary file is left either.
The faults themselves are in drill_program.py. tests/test_faults.py runs this same table.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM

import psutil

PROGRAM = Path(__file__).with_name("drill_program.py")
SHARED_MEMORY = Path("/dev/shm")
RANKS = 2
TIME_TO_START, TIME_TO_END, TIME_TO_VANISH = 120, 15, 12
GRACE_PERIOD = 2
FOLDER_VARIABLE = "DRILL_FOLDER"

RAISED = r"(?s)Process 1 terminated.*ValueError: bad batch"
KILLED = "process 1 terminated with signal SIGKILL"


@dataclass(frozen=True)
class Drill:
    name: str
    cause: str = ""  # a pattern for what must show
    culprit: str = "waits"  # what rank 1 does: this and the next two name functions of drill_program.py
    others: str = "waits"
    parent: str = "launches"
    worker: str | None = None  # the start method of each rank's DataLoader worker
    sent: signal.Signals | None = None  # to the parent, once the ranks are running
    to_group: bool = False
    must_finish: bool = False  # nothing is wrong with the program, so it has to run to its end
    shared_memory: str | None = None  # a size for /dev/shm


def _signalled(name: str, sent: signal.Signals, to_group: bool = False) -> list[Drill]:
    cause = "KeyboardInterrupt" if sent is SIGINT else ""
    common = {"sent": sent, "to_group": to_group}
    return [
        Drill(f"{name}-in-python", cause, worker="fork", **common),
        Drill(f"{name}-in-c", cause, "blocks_in_c", "blocks_in_c", worker="spawn", **common),
    ]


DRILLS = [
    Drill("raises", RAISED, "raises", worker="spawn"),
    Drill("raises-in-collective", RAISED, "raises_in_group", "reduces", worker="fork"),
    Drill("raises-through-finally", RAISED, "raises_through_finally", "reduces"),
    Drill("exits", "process 1 terminated with exit code 3", "exits", worker="spawn"),
    Drill("segfault", "process 1 terminated with signal SIGSEGV", "segfaults", worker="spawn"),
    Drill("killed", KILLED, "is_killed", worker="spawn"),
    Drill("huge-message", r"ValueError: x{1000}x*, the end", "raises_50_megabytes"),
    Drill("others-ignore-sigterm", RAISED, "raises", "ignores_sigterm"),
    Drill("keyboard-interrupt", r"(?s)Process 1 terminated.*KeyboardInterrupt", "is_interrupted"),
    Drill("popen-grandchildren", RAISED, "raises_beside_popen", "waits_beside_popen"),
    Drill("killed-with-forked-worker", KILLED, "is_killed", worker="fork"),
    Drill("killed-with-forked-process", KILLED, "forks_and_is_killed"),
    *_signalled("parent-sigint", SIGINT),
    *_signalled("ctrl-c", SIGINT, to_group=True),
    *_signalled("parent-sigterm", SIGTERM),
    *_signalled("parent-sigkill", SIGKILL),
    Drill("second-start-fails", "no second copy", parent="fails_to_pickle_twice"),
    Drill("dies-in-import", "ImportError: only in a rank", parent="breaks_the_import"),
    Drill("dies-in-import-10-mb", "ImportError: only in a rank", parent="breaks_the_import_with_10_megabytes"),
    Drill("starting-thread-ends", "", "finishes", "finishes", "launches_from_a_thread", must_finish=True),
    Drill("3000-tensors", "", "finishes", "finishes", "sends_3000_tensors", must_finish=True),
    Drill("small-dev-shm", "", "finishes", "finishes", "sends_128_megabytes", must_finish=True, shared_memory="64m"),
    Drill("repeated-launches", parent="launches_repeatedly", must_finish=True),
]
BY_NAME = {drill.name: drill for drill in DRILLS}


@dataclass
class Result:
    problems: list[str]  # what keeps the drill from being clean
    temporary_files: list[str]
    error: str  # the parent's exception, as Python would print it
    output: str
    seconds: float  # from the fault to the parent's end


@functools.cache
def can_mount() -> bool:
    """Whether a drill can have a /dev/shm of its own."""
    with contextlib.suppress(OSError):
        command = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", SHARED_MEMORY]
        return subprocess.run(command, capture_output=True).returncode == 0
    return False


def run(drill: Drill, launcher: str) -> Result:
    with tempfile.TemporaryDirectory(prefix="drill-") as name:
        folder = Path(name)
        temporary, shared = folder / "tmp", folder / "shm" if can_mount() else SHARED_MEMORY
        temporary.mkdir()
        shared.mkdir(exist_ok=True)
        before = set(os.listdir(shared))

        def left_behind() -> list[str]:
            files = {*os.listdir(shared), *_text(folder / "shm-listing").split()} - before
            counts = {"processes": len(_processes(folder)), "/dev/shm files": len(files)}
            return [f"{what} left: {count}" for what, count in counts.items() if count]

        parent = _start(drill, launcher, folder)
        try:
            seconds = _see_out(drill, parent, folder)
            if hung := parent.poll() is None:
                problems = ["the parent hangs"]
            else:
                _wait(lambda: not left_behind(), TIME_TO_VANISH)
                problems = left_behind()
        finally:
            for process in _processes(folder):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            parent.wait()
        error, output = _text(folder / "error"), _text(folder / "output")
        if not hung and not re.search(drill.cause, error + output):
            problems.append("the true cause does not show")
        if drill.must_finish and (parent.returncode or len(list(folder.glob("finished-*"))) != RANKS):
            problems.append("the ranks did not finish")
        return Result(problems, sorted(os.listdir(temporary)), error, output, seconds)


def _start(drill: Drill, launcher: str, folder: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(PROGRAM), launcher, drill.name]
    if can_mount():
        source = f"-t tmpfs -o size={drill.shared_memory} tmpfs" if drill.shared_memory else "--bind shm"
        command = ["unshare", "-rm", "sh", "-c", f'mount {source} {SHARED_MEMORY} && exec "$@"', "sh", *command]
    environment = {name: value for name, value in os.environ.items() if name != "SPAWNSAFE"}
    environment |= {FOLDER_VARIABLE: str(folder), "TMPDIR": str(folder / "tmp"), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"SPAWNSAFE_GRACE_PERIOD": str(GRACE_PERIOD)}
    with open(folder / "output", "wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)


def _see_out(drill: Drill, parent: subprocess.Popen[bytes], folder: Path) -> float:
    def has_ended() -> bool:
        return parent.poll() is not None

    fault = folder / "fault"
    if drill.sent:
        _wait(lambda: has_ended() or len(list(folder.glob("ready-*"))) == RANKS, TIME_TO_START)
        if has_ended():
            raise RuntimeError(f"{drill.name} ended before its signal:\n{_text(folder / 'output')}")
        time.sleep(0.2)  # from saying that it is ready, a rank still has to get into the call that blocks
        (os.killpg if drill.to_group else os.kill)(parent.pid, drill.sent)
        fault.touch()
    _wait(lambda: has_ended() or fault.exists(), TIME_TO_START)
    _wait(has_ended, TIME_TO_END)
    return time.time() - fault.stat().st_mtime if fault.exists() else math.nan


def _processes(folder: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(FOLDER_VARIABLE) == str(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _wait(until: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not until() and time.monotonic() < deadline:
        time.sleep(0.1)


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launcher", choices=["torch", "spawnsafe"], help="only this one")
    parser.add_argument("names", nargs="*", metavar="DRILL", help=f"any of {', '.join(BY_NAME)}")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BY_NAME]:
        parser.error(f"no such drill: {', '.join(unknown)}")
    drills = [BY_NAME[name] for name in options.names] or DRILLS
    if not can_mount() and any(drill.shared_memory for drill in drills):
        print("Without user namespaces, the drill with a small /dev/shm is left out.")
        drills = [drill for drill in drills if not drill.shared_memory]
    counts, failed = [], False
    for launcher in [options.launcher] if options.launcher else ["torch", "spawnsafe"]:
        clean = spotless = 0
        for drill in drills:
            result = run(drill, launcher)
            clean += not result.problems
            spotless += not result.problems and not result.temporary_files
            files = f" (temporary files left: {len(result.temporary_files)})" * bool(result.temporary_files)
            seconds = "" if math.isnan(result.seconds) else f"{result.seconds:.1f} s"
            verdict = "; ".join(result.problems) or "clean"
            print(f"{launcher:10} {drill.name:28} {seconds:>7}  {verdict}{files}", flush=True)
        counts.append(f"{launcher}: {clean} of {len(drills)} clean, {spotless} spotless")
        failed |= launcher == "spawnsafe" and spotless < len(drills)
    print(*counts, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
