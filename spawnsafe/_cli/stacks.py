"""`spawnsafe stacks`: show where a live job's ranks and workers are."""

from __future__ import annotations

import contextlib
import sys

import psutil

from spawnsafe._ipc import stack_file
from spawnsafe._platform import stack_dumps
from spawnsafe._report import stacks


def main(pid: int) -> int:
    try:
        job = psutil.Process(pid)
        stack_dumps.candidate_files(pid)
        processes = [job, *job.children(recursive=True)]
    except (psutil.NoSuchProcess, FileNotFoundError, ValueError, OverflowError):
        return _fail(f"there is no process {pid}")
    except (psutil.AccessDenied, PermissionError):
        return _fail(f"process {pid} can't be looked into; run this as the user who started it")
    with contextlib.ExitStack() as stack:
        files = []
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):  # it has just ended
                # Only a process that holds a stack file in its own name is sent a signal.
                held = stack_file.opened(stack_dumps.candidate_files(process.pid), stack)
                files += [file for file in held if stack_file.owner_pid(file) == process.pid][:1]
        dumps = stack_file.collect(files)
    if not dumps:
        return _fail(f"process {pid} is not a spawnsafe job, or has no rank or worker running at the moment")
    print(stacks.grouped(dumps))
    return 0


def _fail(problem: str) -> int:
    print(f"spawnsafe stacks: {problem}", file=sys.stderr)
    return 1
