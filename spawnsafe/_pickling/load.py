"""Loads the pickles of a payload."""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from spawnsafe._pickling.gc_pause import gc_paused
from spawnsafe._pickling.tolerant_load import Segments, StartAgain, load_rest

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
    """Load the pickles in the order of the stream. Return the root, and the names of the steps that failed."""
    while True:
        with contextlib.suppress(StartAgain):
            return _load_once(stream, segments)


def _load_once(stream: mmap.mmap, segments: Segments) -> tuple[Any, list[str]]:
    stream.seek(0)
    unpickler = pickle.Unpickler(stream)
    root_span, root = segments[0][0], None
    for span in sorted((span for span, _ in segments), key=lambda span: span.start):
        if span == root_span:
            root = unpickler.load()
            continue
        try:
            unpickler.load()
        except Exception:
            return load_rest(stream, segments, span.start, unpickler.memo.copy(), root)
    return root, []
