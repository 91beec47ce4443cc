"""Turns what faulthandler has written into an account of where processes were. It has no values, and no source."""

from __future__ import annotations

import re

from spawnsafe._project.origin import is_installed

CRASH_HEADINGS = ("Fatal Python error", "Windows fatal exception")
_THREADS_SHOWN = 6
_FRAMES_SHOWN = 40
# The threads of one dump have a blank line between them, and two dumps have none.
_NEXT_DUMP = re.compile(rf"(?<=[^\n]\n)(?=(?:Current thread|Thread) 0x|Stack \(|{'|'.join(CRASH_HEADINGS)})")
_ESCAPE = re.compile(r"\\x[89a-f][0-9a-f]|\\u[0-9a-f]{4}")
_FRAME = re.compile(r'^  (File ".*", line \S+ in .*)$', re.MULTILINE)
# Beyond such a frame there is only the start of the process, or the stack of the one that it was forked from.
_ENTRY = re.compile(r'(_child/rank\.py", .* in run|_child/bootstrap\.py", .*|/process\.py", .* in _bootstrap)$')
_PLUMBING = re.compile(r'/spawnsafe/_|/multiprocessing/process\.py"|^File "<frozen ')
_OTHER_PYTHON = re.compile(r"/lib(64)?/python3\.\d+t?/")
_WAITS_FOR_OTHERS = re.compile(r'/torch/(distributed/|utils/data/dataloader\.py")|/multiprocessing/')

Thread = tuple[str, ...]  # its frames, the innermost first


def last_dump(written: bytes) -> str:
    text = _NEXT_DUMP.split(written.decode(errors="replace").replace("\r", ""))[-1]
    return _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)


def grouped(dumps: list[tuple[str, str]]) -> str:
    """Show each stack once, under the names of the processes that have it. The odd one out comes first."""
    groups: dict[tuple[Thread, ...], list[str]] = {}
    for name, dump in sorted(dumps, key=lambda pair: re.sub(r"\d+", lambda number: number[0].zfill(9), pair[0])):
        groups.setdefault(_threads(dump), []).append(name)

    def order(threads: tuple[Thread, ...]) -> tuple[bool, int, bool]:
        thread = threads[0] if threads else ()
        waits = any(_WAITS_FOR_OTHERS.search(_posix(frame)) for frame in thread[: _users_line(thread)])
        is_idle = waits and _users_line(thread) is None
        return is_idle, len(groups[threads]), waits

    return "\n\n".join(f"{_names(groups[threads])}:\n{_format(threads)}" for threads in sorted(groups, key=order))


def of_crash(dump: str) -> str:
    """Show the thread that has crashed, and then the others."""
    current = [_frames(part) for part in dump.split("\n\n") if part.startswith("Current thread 0x")]
    return _format(tuple(dict.fromkeys([*filter(None, current), *_threads(dump)])))


def _threads(dump: str) -> tuple[Thread, ...]:
    """Return the main thread and those in the user's code. A progress bar's must not make its process look odd."""
    main, *others = [_frames(part) for part in reversed(dump.split("\n\n")) if _FRAME.search(part)] or [()]
    users = sorted({thread for thread in others if _users_line(thread) is not None})
    return tuple(filter(None, [*users, main] if _users_line(main) is None else [main, *users]))


def _frames(thread: str) -> Thread:
    frames = _FRAME.findall(thread)
    end = next((index for index, frame in enumerate(frames) if _ENTRY.search(_posix(frame))), None)
    return tuple(frame for frame in frames[:end] if not _PLUMBING.search(_posix(frame))) or tuple(frames[:1])


def _users_line(thread: Thread) -> int | None:
    """Return the position of the innermost frame that is in the user's code."""
    for index, frame in enumerate(thread):
        file = frame.split('"')[1]
        if not (is_installed(file) or _OTHER_PYTHON.search(file) or _PLUMBING.search(_posix(frame))):
            return index
    return None


def _format(threads: tuple[Thread, ...]) -> str:
    shown = []
    for thread in threads[:_THREADS_SHOWN]:
        lead = _users_line(thread) or 0
        inside = [f"    inside {frame}" for frame in reversed(thread[:lead][:_FRAMES_SHOWN])]
        callers = [f"    from   {frame}" for frame in thread[lead + 1 :][:_FRAMES_SHOWN]]
        shown.append("\n".join([f"  {thread[lead]}", *inside, *callers]))
    return "\n  Another thread:\n".join(shown) or "  no answer: it is still starting, or is suspended"


def _names(names: list[str]) -> str:
    """Turn "rank 0" and "rank 2" into "Ranks 0, 2"."""
    by_kind: dict[str, list[str]] = {}
    for kind, _, number in (name.rpartition(" ") for name in names):
        by_kind.setdefault(kind, []).append(number)
    parts = []
    for kind, numbers in by_kind.items():
        plural = "" if len(numbers) == 1 else "es" if kind.endswith("s") else "s"
        parts.append(f"{kind}{plural} {', '.join(numbers)}")
    return "; ".join(parts).capitalize()


def _posix(frame: str) -> str:
    return frame.replace("\\", "/")
