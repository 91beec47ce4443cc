"""Bytes back to objects."""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from spawnsafe._pickling.gc_pause import gc_paused

Segments = Sequence[tuple[range, str]]

_attachments: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("attachments")
# Descriptors that have been handed to this process and not yet claimed. They outlast the load, because
# an object may carry a pickle of its own and open it later.
descriptors: dict[str, int] = {}


def attached(index: int) -> Any:
    return _attachments.get()[index]


class Descriptor:
    """What multiprocessing's reducers put in the stream in place of a file descriptor."""

    def __init__(self, token: str) -> None:
        self.token = token

    def detach(self) -> int:
        return descriptors.pop(self.token)


@contextlib.contextmanager
def attaching(attachments: Sequence[Any]) -> Iterator[None]:
    token = _attachments.set(attachments)
    try:
        yield
    finally:
        _attachments.reset(token)


@gc_paused()
def load(stream: mmap.mmap, segments: Segments) -> tuple[Any, list[str]]:
    """Return the root, and the names of the extras that would not load."""
    stream.seek(0)
    unpickler = pickle.Unpickler(stream)
    root = unpickler.load()
    for index in range(1, len(segments)):
        try:
            unpickler.load()
        except Exception:
            from spawnsafe._pickling.tolerant_load import load_other_extras

            failed = load_other_extras(stream, [span for span, _ in segments], index, unpickler.memo.copy())
            return root, [segments[extra][1] for extra in failed]
    return root, []
