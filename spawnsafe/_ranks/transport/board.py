"""Where ranks leave word for the parent and for each other: a private folder and two pipes.

Files, because the parent may not be listening, and a rank must never block on what it has to say.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import tempfile
from typing import Any

_OPEN = "open"
# Ranks put their sockets in the folder, and a socket's whole path may have only about 104 characters.
_LONGEST_BASE = 60


class Board:
    def __init__(self) -> None:
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_BASE and os.access("/tmp", os.W_OK)
        self.folder = tempfile.mkdtemp(prefix="spawnsafe-", dir="/tmp" if too_long else None)
        self._owner = os.lstat(self.folder).st_uid
        self._seen: dict[str, set[int]] = {}
        self.bell, self._bell_pull = multiprocessing.Pipe(duplex=False)
        # Written to and never read, so that it wakes every rank.
        self._gate, self._gate_key = multiprocessing.Pipe(duplex=False)

    def path(self, topic: str, index: int) -> str:
        return os.path.join(self.folder, f"{topic}-{index}")

    def place(self, topic: str, index: int) -> str:
        """A path to write to. During a long launch, a cleaner of temporary files may have taken the folder."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        if not self._is_ours():
            raise PermissionError(f"{self.folder} now belongs to another user")
        return self.path(topic, index)

    def post(self, topic: str, index: int, message: Any = None) -> None:
        draft = self.place(f"draft.{topic}", index)
        with open(draft, "wb") as file:
            pickle.dump(message, file)
        os.replace(draft, self.path(topic, index))
        self.ring()

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell_pull.send_bytes(b"")

    def read(self, topic: str, index: int) -> Any:
        if not self._is_ours():
            raise FileNotFoundError(self.folder)
        with open(self.path(topic, index), "rb") as file:
            return pickle.load(file)

    def read_all(self, topic: str) -> dict[int, Any]:
        """What is still there to read, which is nothing once the launch has been cleaned up."""
        messages = {}
        for index in sorted(self.posted(topic)):
            with contextlib.suppress(FileNotFoundError):
                messages[index] = self.read(topic, index)
        return messages

    def posted(self, topic: str) -> set[int]:
        seen = self._seen.setdefault(topic, set())
        with contextlib.suppress(FileNotFoundError):
            if self._is_ours():
                names = (name.partition("-") for name in os.listdir(self.folder))
                seen.update(int(index) for found, _, index in names if found == topic)
        return set(seen)

    def _is_ours(self) -> bool:
        """Once the folder has gone anyone could make another, and what is posted there gets unpickled."""
        return os.lstat(self.folder).st_uid == self._owner

    def silence(self) -> None:
        while self.bell.poll():
            self.bell.recv_bytes()

    def open_gate(self, go: bool) -> None:
        """End the ranks' wait, to enter `fn` or to leave."""
        if go:
            open(self.place(_OPEN, 0), "wb").close()
        self._gate_key.send_bytes(b"")

    def wait_at_gate(self) -> bool:
        self._gate.poll(None)
        return os.path.exists(self.path(_OPEN, 0))

    def close(self) -> None:
        for end in (self.bell, self._bell_pull, self._gate, self._gate_key):
            end.close()
