"""The Job Objects and named events of Windows, which Python has no module for."""

from __future__ import annotations

import _thread
import _winapi
import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

KILL_ON_CLOSE, BREAKAWAY_OK, SILENT_BREAKAWAY_OK = 0x2000, 0x800, 0x1000
_PROCESS_IDS, _EXTENDED_LIMITS = 3, 9
_PROCESS_TERMINATE, _PROCESS_SET_QUOTA, _EVENT_MODIFY_STATE, _JOB_ASSIGN_PROCESS = 0x1, 0x100, 0x2, 0x1
_MOST_PROCESSES = 1 << 14

_library = ctypes.WinDLL("kernel32", use_last_error=True)


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are used."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("scheduling", wintypes.DWORD * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _ProcessIds(ctypes.Structure):
    """JOBOBJECT_BASIC_PROCESS_ID_LIST."""

    _fields_ = (("assigned", wintypes.DWORD), ("listed", wintypes.DWORD), ("ids", ctypes.c_size_t * _MOST_PROCESSES))


class JobObject:
    """A group of processes. Whatever a member starts is a member too."""

    def __init__(self, name: str | None, flags: int) -> None:
        self._handle = _handle("CreateJobObjectW", None, name)
        self.set_flags(flags)

    def set_flags(self, flags: int) -> None:
        limits = _Limits(flags=flags)
        _call("SetInformationJobObject", self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))

    def add(self, pid: int) -> None:
        _assign(self._handle, pid)

    def pids(self) -> list[int]:
        found = _ProcessIds()
        _call("QueryInformationJobObject", self._handle, _PROCESS_IDS, ctypes.byref(found), ctypes.sizeof(found), None)
        return found.ids[: found.listed]

    def close(self) -> None:
        _call("CloseHandle", self._handle)


def add_to_job(name: str, pid: int) -> None:
    """Add a process to another's job, and keep no handle: the job must close when its owner ends."""
    with _opened("OpenJobObjectW", _JOB_ASSIGN_PROCESS, name) as job:
        _assign(job, pid)


def answer_requests(kind: str, answer: Callable[[], object]) -> None:
    """Call `answer` on a thread for each `request` of this kind. These are named events, as there are no signals."""
    event = _handle("CreateEventW", None, False, False, f"Local\\spawnsafe-{kind}-{os.getpid()}")

    def serve() -> None:
        while True:
            _winapi.WaitForSingleObject(event.value or 0, _winapi.INFINITE)
            answer()

    _thread.start_new_thread(serve, ())  # `threading` doesn't list this one


def request(kind: str, pid: int) -> None:
    """Make a request of another process. One that doesn't answer this kind yet, or has ended, never sees it."""
    name = f"Local\\spawnsafe-{kind}-{pid}"
    with contextlib.suppress(OSError), _opened("OpenEventW", _EVENT_MODIFY_STATE, name) as event:
        _call("SetEvent", event)


def _assign(job: wintypes.HANDLE, pid: int) -> None:
    with _opened("OpenProcess", _PROCESS_TERMINATE | _PROCESS_SET_QUOTA, pid) as process:
        _call("AssignProcessToJobObject", job, process)


@contextlib.contextmanager
def _opened(function: str, access: int, name: str | int) -> Iterator[wintypes.HANDLE]:
    handle = _handle(function, access, False, name)
    try:
        yield handle
    finally:
        _call("CloseHandle", handle)


def _handle(function: str, *args: Any) -> wintypes.HANDLE:
    getattr(_library, function).restype = wintypes.HANDLE
    return wintypes.HANDLE(_call(function, *args))


def _call(function: str, *args: Any) -> int:
    if result := getattr(_library, function)(*args):
        return result
    raise ctypes.WinError(ctypes.get_last_error())
