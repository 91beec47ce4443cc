"""Loading that goes on after an error: past an extra that fails, or through a whole trial."""

from __future__ import annotations

import contextlib
import io
import mmap
import pickle
import pickletools
import pkgutil
from collections.abc import Callable
from typing import Any

from spawnsafe._upstream import python_internals

_MAKE_AN_OBJECT = pickle.REDUCE + pickle.NEWOBJ + pickle.STACK_GLOBAL + pickle.FROZENSET
_FILL_AN_OBJECT = pickle.BUILD + pickle.SETITEMS + pickle.APPENDS + pickle.ADDITEMS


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


def load_other_extras(stream: mmap.mmap, spans: list[range], failed: int, loaded: dict[int, Any]) -> list[int]:
    """Return the pickles that fail, from `failed` on. They share one memo, so one that needs a lost object does too."""
    left_out, memoized, memo = [], 0, _MemoWithGaps(loaded)
    for index, span in enumerate(spans):
        data = stream[span.start : span.stop]
        first, memoized = memoized, memoized + sum(op.name == "MEMOIZE" for op, _, _ in pickletools.genops(data))
        if index < failed:
            continue
        unpickler = python_internals.PythonUnpickler(io.BytesIO(data))
        unpickler.memo = memo
        with contextlib.suppress(Exception):
            if index > failed:
                unpickler.load()
                continue
        _keep_only_names(data, first, memo)
        left_out.append(index)
    return left_out


def _keep_only_names(data: bytes, index: int, memo: dict[int, Any]) -> None:
    """Fill a failed pickle's part of the memo. Its objects may be half built; its strings and globals are sound."""
    pushed: list[Any] = []
    for op, argument, _ in pickletools.genops(data):
        if op.name == "MEMOIZE":
            memo[index], index = pushed[-1], index + 1
        elif "BINUNICODE" in op.name or "BINBYTES" in op.name:
            pushed.append(argument)
        elif op.name.endswith("BINGET"):
            pushed.append(memo.get(argument or 0))
        elif op.name != "FRAME":
            pushed.append(_Broken)
            if op.name == "STACK_GLOBAL":
                with contextlib.suppress(Exception):
                    pushed[-1] = pkgutil.resolve_name(":".join(pushed[-3:-1]))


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

    unpickler = python_internals.PythonUnpickler(body)
    unpickler.dispatch = {
        opcode: tolerant(opcode, action) if opcode in _MAKE_AN_OBJECT + _FILL_AN_OBJECT else action
        for opcode, action in unpickler.dispatch.items()
    }
    unpickler.dispatch[pickle.FRAME[0]] = lambda _: body.read(8)  # unframed, the position is exact
    unpickler.load()
    return failures
