"""Finds out why a launch is ending, while its ranks can still be asked, and puts that into words."""

from __future__ import annotations

import sys

from spawnsafe._ipc.protocol import ChildConfig, ForkConfig, RankFailure, Stage, Status
from spawnsafe._parent.monitor import Monitor
from spawnsafe._parent.process_tree import ProcessTree
from spawnsafe._platform import system
from spawnsafe._report import stacks

# How long a failed rank gets to finish exiting, and the true cause to show up behind a lost peer.
_TIME_TO_SETTLE = 5.0
_TIME_TO_SETTLE_WITHOUT_EXIT = 1.0
_TIME_TO_SEND_EXCEPTION = 10.0
_TIME_TO_ANSWER = 0.5

_OTHERS_SHOWN = 8


def find_cause(monitor: Monitor, failed_rank_exits: bool) -> RankFailure:
    """Wait a little for the failures to come in, and return the one that caused the others."""

    def is_clear() -> bool:
        first = monitor.failures()[0]
        return not first.lost_peer and (first.process in monitor.exit_codes or not failed_rank_exits)

    def has_sent_exception() -> bool:
        return cause.process in monitor.exit_codes or cause.rank in monitor.status.ranks_with(Status.EXCEPTION_SENT)

    monitor.poll_until(_TIME_TO_SETTLE if failed_rank_exits else _TIME_TO_SETTLE_WITHOUT_EXIT, is_clear)
    cause = monitor.failures()[0]
    monitor.poll_until(_TIME_TO_SEND_EXCEPTION, has_sent_exception)
    return cause


def lost_peer_notes(monitor: Monitor, tree: ProcessTree) -> list[str]:
    """Ask the other ranks what they are handling. This is for when the only error is "connection closed by peer"."""
    tree.request_status()
    monitor.poll_until(_TIME_TO_ANSWER)
    found = [
        f"Rank {other.rank} was in an `except` or `finally` block for what may be the true cause:\n{other.text}"
        for other in list(monitor.status.read_all(Status.HANDLING).values())[:_OTHERS_SHOWN]
        if not other.lost_peer
    ]
    finished = sorted(index for index, code in monitor.exit_codes.items() if code == 0)
    if finished and not found:
        found.append(f"The lost peer may be {rank_list(finished)}, which had already ended without an error.")
    return found


def notes(monitor: Monitor, cause: RankFailure, others: list[RankFailure], memory_kills: int | None) -> list[str]:
    """Return what we add to the launcher's error. `memory_kills` is the kernel's count from before the launch."""
    found, exit_code = [], monitor.exit_code(cause)
    if cause.stage is not Stage.RUN:
        found.append("This happened while the process was starting, before it could enter fn.")
    if cause.stage is Stage.LOAD:
        found.append("An object failed to load; spawnsafe.check(fn, args) gives its path.")
    if exit_code == system.KILLED and not cause.text:
        found.append(_why_killed(memory_kills))
    if system.is_crash(exit_code) and (dump := monitor.crash_dump(cause.process)):
        found.append(f"The Python stack of rank {cause.rank} when it died:\n{stacks.of_crash(dump)}")
    if others:
        lines = [f"  rank {other.rank}: {other.summary or ending(monitor.exit_code(other))}" for other in others]
        more = [f"  and {len(lines) - _OTHERS_SHOWN} more"] * (len(lines) > _OTHERS_SHOWN)
        found.append("\n".join([f"Ranks that failed after rank {cause.rank}:", *lines[:_OTHERS_SHOWN], *more]))
    return found


def start_notes(source: ChildConfig | ForkConfig) -> list[str]:
    way_out = " If it has tripped over that state, launch with inherit=False."
    has_state = isinstance(source, ForkConfig) or source.before_import is not None
    return [f"The rank had {source.start}.{way_out * has_state}"] if source.start else []


def add_notes(error: BaseException, lines: list[str]) -> None:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), *lines]
    if sys.version_info < (3, 11) and lines:  # its tracebacks don't show notes
        print(*lines, sep="\n", file=sys.stderr)


def ending(exit_code: int) -> str:
    """Say how a process ended, in torch's own words, which programs match on."""
    name = system.signal_name(exit_code)
    return f"terminated with signal {name}" if name else f"terminated with exit code {exit_code}"


def rank_list(indexes: list[int]) -> str:
    return f"rank{'s' * (len(indexes) != 1)} {', '.join(map(str, indexes))}"


def _why_killed(before: int | None) -> str:
    after = system.memory_kills()
    if before is None or after is None:
        return "SIGKILL often means that memory ran out, but this system does not say whether it did."
    if after > before:
        return "Memory is the likely reason: the kernel's out-of-memory killer ran during this launch."
    return "Memory is not the likely reason: the out-of-memory killer did not run. Something else sent SIGKILL."
