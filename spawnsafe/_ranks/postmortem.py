"""The words for how a launch ended: exits, signals, stacks, and the other ranks."""

from __future__ import annotations

import contextlib
import re
import signal
import sys
from pathlib import Path

from spawnsafe._ranks.board import Board
from spawnsafe._ranks.failure import Failure, Stage

_OTHERS_SHOWN = 8
_STACK_LINES = 60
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
    if not first.text and (stack := read_stack(board, first.process)):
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


def read_stack(board: Board, index: int) -> str:
    try:
        lines = Path(board.path("stack", index)).read_text(errors="replace").splitlines()
    except OSError:
        return ""
    wanted = [
        line for line in lines if line and not line.startswith("Extension modules") and not _OUR_FRAME.search(line)
    ]
    return "\n".join(
        wanted[-_STACK_LINES:] if "Current thread" in "".join(wanted[_STACK_LINES:]) else wanted[:_STACK_LINES]
    )


def grouped_stacks(board: Board, running: list[int]) -> str:
    """Ranks with the same stack are listed together, the smallest group first, since that is the odd one out."""
    groups: dict[str, list[int]] = {}
    for index in running:
        stack = re.sub(r"(?i)^(current )?thread 0x\w+", "Thread", read_stack(board, index), flags=re.MULTILINE)
        groups.setdefault(stack or "  no stack: it is still starting, or is stopped", []).append(index)
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    return "\n\n".join(f"{ranks(indexes).capitalize()}:\n{stack}" for stack, indexes in ordered)


def ranks(indexes: list[int]) -> str:
    return f"rank{'s' * (len(indexes) != 1)} {', '.join(map(str, indexes))}"


def _why_killed(before: int | None) -> str:
    after = memory_kills()
    if before is None or after is None:
        return "SIGKILL often means that memory ran out, but this system does not say whether it did."
    if after > before:
        return "Memory is the likely reason: the kernel's out-of-memory killer ran during this launch."
    return "Memory is not the likely reason: the out-of-memory killer did not run. Something else sent SIGKILL."
