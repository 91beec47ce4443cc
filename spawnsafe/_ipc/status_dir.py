"""The private folder in which ranks and parent leave word for each other, and two pipes that wake them.

Status goes into files because the parent may not be listening, and a rank must never block on what it has to say.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from spawnsafe._ipc.protocol import Status
from spawnsafe._platform import system

_ENOUGH_SPACE = 1 << 20


class StatusDir:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="spawnsafe-", dir=next(filter(_has_room, system.temp_folders()), None))
        self.workers_folder = os.path.join(self.folder, "stacks")  # has the stack files of the ranks' descendants
        self._owner = os.lstat(self.folder).st_uid
        self._seen: dict[Status, set[int]] = {}
        self.wakeup_pipe, self._wakeup_writer = multiprocessing.Pipe(duplex=False)
        # The start pipe is written to and never read, so that one byte wakes every rank.
        self._start_pipe, self._start_writer = multiprocessing.Pipe(duplex=False)

    def path(self, status: Status, index: int) -> str:
        return status_path(self.folder, status, index)

    def writable_path(self, status: Status, index: int) -> str:
        """Return `path`, having made the folder again if a cleaner of temporary files has removed it."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        if not self._is_ours():
            raise PermissionError(f"{self.folder} now belongs to another user")
        return self.path(status, index)

    def write(self, status: Status, index: int = 0, message: Any = None) -> None:
        """Write a status and wake the parent. An empty message takes no disk space, and reads as None."""
        path = Path(self.writable_path(status, index))
        if message not in (None, []):
            draft = path.with_name(f"draft.{path.name}")
            draft.write_bytes(pickle.dumps(message))
            draft.replace(path)
        else:
            path.touch()
        self.wake_parent()

    def read_all(self, status: Status, skip: Any = ()) -> dict[int, Any]:
        """Return the messages by index, except for those in `skip`. None are left once the launch is cleaned up."""
        messages = {}
        for index in sorted(self.ranks_with(status).difference(skip)):
            with contextlib.suppress(FileNotFoundError):
                if self._is_ours():
                    data = _read(Path(self.path(status, index)))
                    messages[index] = pickle.loads(data) if data else None
        return messages

    def ranks_with(self, status: Status) -> set[int]:
        """Return the indexes under which this status has been seen."""
        seen = self._seen.setdefault(status, set())
        with contextlib.suppress(FileNotFoundError):
            if self._is_ours():
                names = (name.partition("-") for name in os.listdir(self.folder))
                seen.update(int(index) for found, _, index in names if found == status.value)
        return set(seen)

    def wake_parent(self) -> None:
        with contextlib.suppress(OSError):
            self._wakeup_writer.send_bytes(b".")

    def drain_wakeups(self) -> None:
        while self.wakeup_pipe.poll():
            self.wakeup_pipe.recv_bytes()

    def release_ranks(self, go: bool) -> None:
        """End the ranks' wait at the start, to enter `fn` or to leave."""
        self.write(Status.GO if go else Status.CANCELLED)
        self._start_writer.send_bytes(b".")

    def wait_for_start(self, seconds: float) -> bool | None:
        """Return what `release_ranks` was given, or None if it is not called in this time."""
        woken = self._start_pipe.poll(seconds)
        if self.ranks_with(Status.CANCELLED):
            return False
        return True if woken or self.ranks_with(Status.GO) else None

    def close(self) -> None:
        for end in (self.wakeup_pipe, self._wakeup_writer, self._start_pipe, self._start_writer):
            end.close()

    def _is_ours(self) -> bool:
        """True if the folder has its first owner. Once it has gone anyone could make another, and we unpickle it."""
        return os.lstat(self.folder).st_uid == self._owner


def status_path(folder: str, status: Status, index: int) -> str:
    return os.path.join(folder, f"{status.value}-{index}")


def multiprocessing_settings(folder: str) -> dict[str, str]:
    """Return the settings that make a rank and its descendants put their files where the launch can remove them."""
    # macOS allows a semaphore's name 31 characters, of which multiprocessing takes 9.
    return {"tempdir": folder, "semprefix": f"/mp-{os.path.basename(folder)[-8:]}"}


def _read(path: Path) -> bytes:
    for _ in range(100):
        with contextlib.suppress(PermissionError):  # Windows lists a file a moment before its renaming is over
            return path.read_bytes()
        time.sleep(0.01)
    return path.read_bytes()


def _has_room(folder: str) -> bool:
    if not os.access(folder, os.W_OK):
        return False
    usage = shutil.disk_usage(folder)
    return usage.free >= _ENOUGH_SPACE or not usage.total  # a tmpfs without a size reports none
