"""The words for how a launch ended: exits, signals, stacks, and the other ranks."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from spawnsafe._ranks.transport.board import Board
from spawnsafe._ranks.transport.failure import Failure, Stage

_OTHERS_SHOWN = 8
_THREADS_SHOWN = 6
_FRAMES_SHOWN = 40
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_THREAD = re.compile(r"^(Current thread|Thread) 0x\w+ (\[.*\] )?|^Stack ")
_RUNS_FN = re.compile(r'inside[/\\]entry\.py", line \d+ in run\n')
_OUR_FRAME = re.compile(r'File ".*[/\\](spawnsafe[/\\]_|multiprocessing[/\\](spawn|process|popen_fork)\.py)')


def signal_name(exit_code: int) -> str:
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"<Unknown signal {-exit_code}>"


def ending(exit_code: int) -> str:
    """torch's own words, which programs match on."""
    return (
        f"terminated with signal {signal_name(exit_code)}"
        if exit_code < 0
        else f"terminated with exit code {exit_code}"
    )


def memory_kills() -> int | None:
    """How many processes the kernel has killed for memory, in this container or else on this machine."""
    for counters in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(counters).read_text(), re.MULTILINE):
                return int(found[1])
    return None


def notes(first: Failure, others: list[Failure], board: Board, memory_kills_before: int | None) -> list[str]:
    found = []
    if first.stage is not Stage.RUN:
        found.append("This happened while the process was starting, before it could enter fn.")
    if first.stage is Stage.LOAD:
        found.append("An object failed to load; spawnsafe.check(fn, args) gives its path.")
    if first.exit_code == -signal.SIGKILL and not first.text:
        found.append(_why_killed(memory_kills_before))
    if -(first.exit_code or 0) in _CRASHES and (stack := read_stack(board, first.process)):
        found.append(f"The Python stack of rank {first.rank} when it died:\n{stack}")
    if others:
        lines = [f"  rank {other.rank}: {other.summary or ending(other.exit_code or 0)}" for other in others]
        more = [f"  and {len(lines) - _OTHERS_SHOWN} more"] * (len(lines) > _OTHERS_SHOWN)
        found.append("\n".join([f"Ranks that failed after rank {first.rank}:", *lines[:_OTHERS_SHOWN], *more]))
    return found


def add_notes(error: BaseException, lines: list[str]) -> None:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), *lines]
    if sys.version_info < (3, 11) and lines:  # its tracebacks don't show notes
        print(*lines, sep="\n", file=sys.stderr)


def suspicions(handling: list[Failure], finished: list[int]) -> list[str]:
    """For a cause that only tells of a lost peer: what the other ranks were doing."""
    found = [
        f"Rank {other.rank} was in an `except` or `finally` block for what may be the true cause:\n{other.text}"
        for other in handling[:_OTHERS_SHOWN]
        if not other.bystander
    ]
    if finished and not found:
        found.append(f"The lost peer may be {ranks(finished)}, which had already ended without an error.")
    return found


def crash_time(board: Board, index: int, exit_code: int) -> float | None:
    """When a rank wrote the stack of its crash, on the monotonic clock."""
    with contextlib.suppress(OSError):
        if -exit_code in _CRASHES and (file := os.stat(board.path("stack", index))).st_size:
            return time.monotonic() - (time.time() - file.st_mtime)
    return None


def read_stack(board: Board, index: int) -> str:
    return _shown(_threads(board, index), first=lambda thread: thread.startswith("Current"))


def grouped_stacks(board: Board, running: list[int]) -> str:
    """Ranks with the same stack are listed together, the smallest group first, since that is the odd one out."""
    groups: dict[tuple[str, ...], tuple[str, list[int]]] = {}
    for index in running:
        threads = [_THREAD.sub("Thread ", thread) for thread in _threads(board, index)]
        # A progress bar's thread, or a queue's, must not make its rank look odd.
        telling = tuple(filter(_RUNS_FN.search, threads)) or tuple(threads)
        groups.setdefault(telling, (_shown(threads, first=_RUNS_FN.search), []))[1].append(index)
    return "\n\n".join(
        f"{ranks(indexes).capitalize()}:\n{stack or '  no stack: it is still starting, or is stopped'}"
        for stack, indexes in sorted(groups.values(), key=lambda group: len(group[1]))
    )


def _threads(board: Board, index: int) -> list[str]:
    """The stack of each thread, from what faulthandler has written."""
    try:
        dump = Path(board.path("stack", index)).read_text(errors="replace")
    except OSError:
        return []
    return [part for part in dump.split("\n\n") if _THREAD.match(part)]


def _shown(threads: list[str], first: Callable[[str], object]) -> str:
    lines = []
    for thread in sorted(threads, key=lambda thread: not first(thread))[:_THREADS_SHOWN]:
        lines += [line for line in thread.splitlines() if not _OUR_FRAME.search(line)][:_FRAMES_SHOWN]
    return "\n".join(lines)


def ranks(indexes: list[int]) -> str:
    return f"rank{'s' * (len(indexes) != 1)} {', '.join(map(str, indexes))}"


def _why_killed(before: int | None) -> str:
    after = memory_kills()
    if before is None or after is None:
        return "SIGKILL often means that memory ran out, but this system does not say whether it did."
    if after > before:
        return "Memory is the likely reason: the kernel's out-of-memory killer ran during this launch."
    return "Memory is not the likely reason: the out-of-memory killer did not run. Something else sent SIGKILL."
