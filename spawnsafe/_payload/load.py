"""Bytes back to objects."""

from __future__ import annotations

import contextlib
import contextvars
import io
import mmap
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spawnsafe import _upstream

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


def load(stream: mmap.mmap, segments: Segments) -> tuple[Any, list[str]]:
    """Return the root, and the names of the extras that would not load."""
    stream.seek(0)
    unpickler = pickle.Unpickler(stream)
    root = unpickler.load()
    for index in range(1, len(segments)):
        try:
            unpickler.load()
        except Exception:
            return root, _load_other_extras(stream, segments, index, unpickler.memo.copy())
    return root, []


def _load_other_extras(stream: mmap.mmap, segments: Segments, failed: int, memo: dict[int, Any]) -> list[str]:
    """Go on after an extra that failed, leaving out those that share an object with it."""
    import pickletools

    left_out, memoized, shared_memo = [], 0, _MemoWithGaps(memo)
    for index, (span, name) in enumerate(segments):
        data = stream[span.start : span.stop]
        first, memoized = (memoized, memoized + sum(op.name == "MEMOIZE" for op, _, _ in pickletools.genops(data)))
        if index < failed:
            continue
        unpickler = _upstream.PythonUnpickler(io.BytesIO(data))
        unpickler.memo = shared_memo
        with contextlib.suppress(Exception):
            if index > failed:
                unpickler.load()
                continue
        shared_memo.update(dict.fromkeys(range(first, memoized), _Broken))
        left_out.append(name)
    return left_out


class _Broken:
    """Takes the place of an object that failed to load, and accepts whatever pickle does to it next."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *args: Any, **kwargs: Any) -> _Broken:
        return self

    def __setstate__(self, state: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, items: Any) -> None: ...


class _MemoWithGaps(dict[int, Any]):
    def __getitem__(self, index: int) -> Any:
        if (value := super().__getitem__(index)) is _Broken:
            raise KeyError(index)
        return value


def find_failures(stream: mmap.mmap, root: range) -> list[tuple[int, Exception]]:
    """Load the root without stopping at errors. Return each with the position after its opcode."""
    failures: list[tuple[int, Exception]] = []
    body = io.BytesIO(stream[root.start : root.stop])

    def tolerant(opcode: int, action: Callable[[Any], None]) -> Callable[[Any], None]:
        def run(unpickler: Any) -> None:
            try:
                action(unpickler)
            except Exception as error:
                failures.append((body.tell(), error))
                if opcode == pickle.REDUCE[0]:
                    unpickler.stack.pop()
                if opcode in _MAKE_AN_OBJECT:
                    unpickler.stack.append(_Broken if opcode == pickle.STACK_GLOBAL[0] else _Broken())

        return run

    unpickler = _upstream.PythonUnpickler(body)
    unpickler.dispatch = {
        opcode: tolerant(opcode, action) if opcode in _MAKE_AN_OBJECT + _FILL_AN_OBJECT else action
        for opcode, action in unpickler.dispatch.items()
    }
    unpickler.dispatch[pickle.FRAME[0]] = lambda _: body.read(8)  # unframed, the position is exact
    unpickler.load()
    return failures


_MAKE_AN_OBJECT = pickle.REDUCE + pickle.NEWOBJ + pickle.STACK_GLOBAL + pickle.FROZENSET
_FILL_AN_OBJECT = pickle.BUILD + pickle.SETITEMS + pickle.APPENDS + pickle.ADDITEMS
