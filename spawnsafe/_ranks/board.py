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


class Board:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="spawnsafe-")
        self.bell, self._bell_pull = multiprocessing.Pipe(duplex=False)
        # Written to and never read, so that it wakes every rank.
        self._gate, self._gate_key = multiprocessing.Pipe(duplex=False)

    def path(self, topic: str, index: int) -> str:
        return os.path.join(self.folder, f"{topic}-{index}")

    def post(self, topic: str, index: int, message: Any = None) -> None:
        draft = self.path(f"draft.{topic}", index)
        with open(draft, "wb") as file:
            pickle.dump(message, file)
        os.replace(draft, self.path(topic, index))
        self.ring()

    def ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell_pull.send_bytes(b"")

    def read(self, topic: str, index: int) -> Any:
        with open(self.path(topic, index), "rb") as file:
            return pickle.load(file)

    def posted(self, topic: str) -> set[int]:
        names = (name.partition("-") for name in os.listdir(self.folder))
        return {int(index) for found, _, index in names if found == topic}

    def silence(self) -> None:
        while self.bell.poll():
            self.bell.recv_bytes()

    def release(self, go: bool) -> None:
        """End the ranks' wait, to enter `fn` or to leave."""
        if go:
            open(self.path(_OPEN, 0), "wb").close()
        self._gate_key.send_bytes(b"")

    def wait_for_release(self) -> bool:
        self._gate.poll(None)
        return os.path.exists(self.path(_OPEN, 0))

    def close(self) -> None:
        for end in (self.bell, self._bell_pull, self._gate, self._gate_key):
            end.close()
