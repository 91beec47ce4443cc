"""Loads the pickles of a payload."""

from __future__ import annotations

import contextlib
import contextvars
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from spawnsafe._base.gc_pause import OLDEST, gc_paused
from spawnsafe._pickling import tolerant_load
from spawnsafe._pickling.tolerant_load import Segments, StartAgain

T = TypeVar("T")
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


@gc_paused(OLDEST)  # young garbage is still freed, because a module that a pickle imports may make a lot
def load(stream: mmap.mmap, segments: Segments) -> tuple[Any, list[str]]:
    """Load the pickles in the order of the stream. Return the root, and the names of the steps that failed."""
    return _until_settled(_load_once, stream, segments)


def find_failures(stream: mmap.mmap, segments: Segments) -> list[tuple[int, Exception]]:
    return _until_settled(tolerant_load.find_failures, stream, segments)


def _until_settled(attempt: Callable[[mmap.mmap, Segments], T], stream: mmap.mmap, segments: Segments) -> T:
    """Repeat a load for as long as a step before the root asks for that, each time with all descriptors."""
    has_earlier_steps = segments[0][0].start > 0
    while True:
        spares = {token: os.dup(fd) for token, fd in descriptors.items()} if has_earlier_steps else {}
        try:
            return attempt(stream, segments)
        except StartAgain:
            descriptors.update({token: spares.pop(token) for token in spares.keys() - descriptors.keys()})
        finally:
            for fd in spares.values():
                os.close(fd)


def _load_once(stream: mmap.mmap, segments: Segments) -> tuple[Any, list[str]]:
    stream.seek(0)
    unpickler = tolerant_load.Unpickler(stream)
    root_span, root = segments[0][0], None
    for span in sorted((span for span, _ in segments), key=lambda span: span.start):
        if span == root_span:
            root = unpickler.load()
            continue
        try:
            unpickler.load()
        except Exception:
            return tolerant_load.load_rest(stream, segments, span.start, unpickler.memo.copy(), root)
    return root, []
