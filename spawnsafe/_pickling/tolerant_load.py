"""Loading that goes on after an error: past an optional step that fails, or through a whole dry run."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import mmap
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from spawnsafe._upstream import python_internals

# Where each pickle lies in a payload's stream, with its name. The root's comes first.
Segments = Sequence[tuple[range, str]]
# How many operands each opcode takes from the stack. None stands for all since the last mark.
_MAKES_AN_OBJECT = {
    **dict.fromkeys((pickle.REDUCE, pickle.NEWOBJ, pickle.STACK_GLOBAL, pickle.TUPLE2), 2),
    **dict.fromkeys((pickle.NEWOBJ_EX, pickle.TUPLE3), 3),
    **dict.fromkeys((pickle.TUPLE, pickle.FROZENSET), None),
    pickle.TUPLE1: 1,
}
_FILLS_AN_OBJECT = {
    # POP ends a call that sets the state of the object below it.
    **dict.fromkeys((pickle.BUILD, pickle.APPEND, pickle.POP), 1),
    **dict.fromkeys((pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS), None),
    pickle.SETITEM: 2,
}
# A pickle of this many bytes is worth handing the memo to the C unpickler, and back.
_LARGE = 1 << 16


def step_marker(start: int) -> bytes:
    """Return the first item of an optional step's list, by which its place in the memo is found."""
    return b"step at %d" % start


class Unpickler(pickle.Unpickler):
    """The C unpickler. A persistent id loads as the next of `objects`, and after those as itself."""

    # This hides the base's descriptor, which is read-only in Python 3.13.0 and forgotten by `__init__` before that.
    persistent_load: Any = None

    def __init__(self, stream: Any, objects: Iterable[Any] = ()) -> None:
        self.persistent_load = functools.partial(next, iter(objects))
        super().__init__(stream)


class StartAgain(BaseException):
    """Raised by a step to have the whole payload loaded again, because earlier steps that failed would now succeed."""


class _Failure(NamedTuple):
    position: int  # in the stream, after the opcode
    error: Exception


class _Loader:
    """Loads pickles in Python. An object that fails breaks the objects that hold it, and no others."""

    def __init__(self, stream: mmap.mmap, memo: dict[int, Any]) -> None:
        self.failures: list[_Failure] = []
        self._stream = stream
        self._broken: dict[int, tuple[object, _Failure]] = {}
        self._unpickler = unpickler = python_internals.PythonUnpickler(stream)
        unpickler.memo, unpickler.dispatch = memo, dict(unpickler.dispatch)
        unpickler.persistent_load = lambda copy: copy
        unpickler.dispatch[pickle.FRAME[0]] = lambda _: stream.read(8)  # unframed, the position is exact
        for opcode, count in (_MAKES_AN_OBJECT | _FILLS_AN_OBJECT).items():
            action = unpickler.dispatch[opcode[0]]
            unpickler.dispatch[opcode[0]] = functools.partial(self._run, action, count, opcode in _FILLS_AN_OBJECT)

    def load(self) -> tuple[Any, _Failure | None]:
        """Load the next pickle. Return its object, and the failure that broke the object if one did."""
        obj = self._unpickler.load()
        return obj, self._cause([obj])

    def load_quickly(self, span: range) -> tuple[Any, _Failure | None]:
        """Do as `load` does, but in C if the pickle is large, refers to no broken object, and does not fail."""
        memo = self._unpickler.memo
        if len(span) >= _LARGE and not self._may_refer_to_broken(data := self._stream[span.start : span.stop]):
            # The C unpickler's memo can't be assigned, so the pickle is made to begin by filling it.
            fill = (pickle.NONE + pickle.BINPERSID + pickle.MEMOIZE + pickle.POP) * len(memo)
            unpickler = Unpickler(io.BytesIO(fill + pickle.NONE + pickle.STOP + data), memo.values())
            unpickler.load()
            with contextlib.suppress(Exception):
                obj = unpickler.load()
                memo.update(unpickler.memo.copy())
                self._stream.seek(span.stop)
                return obj, None
        return self.load()

    def _may_refer_to_broken(self, data: bytes) -> bool:
        """Look for the opcodes that would fetch a broken object. Other data may happen to look the same."""
        indices = [index for index, obj in self._unpickler.memo.items() if id(obj) in self._broken]
        short = (pickle.BINGET + bytes([index]) for index in indices if index < 256)
        long = (pickle.LONG_BINGET + index.to_bytes(4, "little") for index in indices)
        return any(reference in data for reference in (*short, *long))

    def _cause(self, objects: list[Any]) -> _Failure | None:
        return next((self._broken[id(obj)][1] for obj in objects if id(obj) in self._broken), None)

    def _run(self, action: Callable[[Any], None], count: int | None, fills: bool, unpickler: Any) -> None:
        stack, marks = unpickler.stack, len(unpickler.metastack)
        if not stack:  # an empty batch, or a POP that takes a mark
            return action(unpickler)
        below, height = (stack, len(stack) - count) if count else (unpickler.metastack[-1], None)
        height = len(below) if height is None else height
        target = below[height - 1 : height] if fills else []
        failure = self._cause([*target, *stack[-(count or 0) :]]) if self._broken else None
        if failure is None:
            try:
                return action(unpickler)
            except Exception as error:
                self.failures.append(failure := _Failure(self._stream.tell(), error))
        if count is None and len(unpickler.metastack) == marks:
            unpickler.pop_mark()
        below[height:] = [] if fills else [object()]
        for obj in target if fills else below[-1:]:
            self._broken.setdefault(id(obj), (obj, failure))
        return None


def load_rest(
    stream: mmap.mmap, segments: Segments, start: int, memo: dict[int, Any], root: Any
) -> tuple[Any, list[str]]:
    """Finish `load.load` from `start`, where a step has failed. Only a broken root raises."""
    marker = step_marker(start)
    # The step's list comes just before its marker. What the failed attempt has made is forgotten.
    first = next(index for index, obj in reversed(memo.items()) if type(obj) is bytes and obj == marker) - 1
    loader = _Loader(stream, dict(itertools.islice(memo.items(), first)))
    steps, failed = {span.start: (span, name) for span, name in segments}, []
    stream.seek(start)
    while (position := stream.tell()) in steps:
        span, name = steps[position]
        obj, failure = loader.load() if position == start else loader.load_quickly(span)
        if position == segments[0][0].start:
            if failure:
                raise failure.error
            root = obj
        elif failure and name:
            failed.append(name)
    return root, list(dict.fromkeys(failed))


def find_failures(stream: mmap.mmap, segments: Segments) -> list[tuple[int, Exception]]:
    """Load all up to the end of the root. Return the errors that break it, each with the position after its opcode."""
    stream.seek(0)
    loader = _Loader(stream, {})
    while stream.tell() < segments[0][0].start:
        loader.load()
    loader.failures.clear()
    _, cause = loader.load()
    return list(loader.failures or filter(None, [cause]))
