"""Turns an object graph into a payload: with the C pickler if that works, else with the tracing pickler."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from spawnsafe._pickling.converter import PROTOCOL, Converter, Destination, Note, PersistentId
from spawnsafe._pickling.gc_pause import gc_paused
from spawnsafe._pickling.load import Descriptor
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._pickling.reducers import find_conversion
from spawnsafe._pickling.tracing_pickler import PickleFailure, TracingPickler
from spawnsafe._upstream import mp_internals

# Before 3.12 only the recursion limit stands between the C pickler and the end of the stack.
_SAFE_RECURSION_LIMIT = 10_000


def can_overflow_stack() -> bool:
    return sys.version_info < (3, 12) and sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT


class FastPickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, converter: Converter) -> None:
        self.reducer_override = converter.reduce  # type: ignore[method-assign]
        self.dispatch_table = converter.dispatch_table
        super().__init__(stream, PROTOCOL)

    def write(self, obj: Any, location: ObjectPath | None = None, optional: bool = False) -> bool:
        self.dump(obj)
        return True

    def reached(self) -> Container[int]:
        return self.memo.copy()


def fast_pickler(stream: io.BytesIO, converter: Converter, persistent_id: PersistentId | None) -> FastPickler:
    if persistent_id is None:
        return FastPickler(stream, converter)
    # The hook costs a call for every object, so only a pickler that needs it has one.
    hooked = type("FastPickler", (FastPickler,), {"persistent_id": staticmethod(persistent_id)})
    return hooked(stream, converter)


@dataclass
class Payload:
    """The pickles of one pass, and what travels beside them. Nothing has been shared or moved yet."""

    converter: Converter
    stream: io.BytesIO = field(default_factory=io.BytesIO)
    # Where the root's pickle lies in the stream, then each extra's, with a name for the extra.
    segments: list[tuple[range, str]] = field(default_factory=list)
    descriptors: dict[str, io.FileIO] = field(default_factory=dict)
    # Only after a careful pass: paths, sizes and culprits.
    tracer: TracingPickler | None = None
    # Why the same graph could not go by value, if it goes by names that the receiver may not have.
    doubts: list[PickleFailure] = field(default_factory=list)

    @property
    def attachments(self) -> list[Any]:
        return [thing for _, thing in self.converter.attachments.values()]

    @property
    def notes(self) -> list[Note]:
        return self.converter.notes

    @property
    def culprits(self) -> list[PickleFailure]:
        return self.tracer.culprits if self.tracer else []

    def close(self) -> None:
        for descriptor in self.descriptors.values():
            descriptor.close()


@dataclass
class Packer:
    root: Any
    destination: Destination
    receiver: ReceiverImports
    with_extras: bool = True
    persistent_id: PersistentId | None = None
    to_inheriting_ranks: bool = False
    reductions: dict[int, Any] = field(default_factory=dict)

    def pack(self, trace: bool = False) -> Payload:
        """Raises nothing for what can't be sent: see the payload's culprits."""
        with gc_paused():
            if not trace and not can_overflow_stack():
                with contextlib.suppress(Exception):
                    return self._link_weak_references(trace=False)
            payload = self._link_weak_references(trace=True)
        if payload.culprits and payload.converter.distrusted_a_name and not self.receiver.trusting:
            return self._try_names(payload)
        return payload

    def _try_names(self, refused: Payload) -> Payload:
        """Plain pickle would send names here, and the script may well load those modules again."""
        doubting = self.receiver
        self.receiver = ReceiverImports(doubting.script, trusting=True, trusts_main=self.destination.outlives_process)
        payload = self.pack(trace=True)
        if payload.culprits:
            payload.close()
            self.receiver = doubting
            return refused
        refused.close()
        payload.doubts = refused.culprits
        return payload

    def _link_weak_references(self, trace: bool) -> Payload:
        """Whether a weak reference's target travels is known only after a whole pass, so that takes two."""
        payload, pickler = self._one_pass(trace, travelling=None)
        targets = payload.converter.weak_targets
        if not targets:
            return payload
        payload.close()
        reached = pickler.reached()
        return self._one_pass(trace, {key for key in targets if key in reached})[0]

    def _one_pass(self, trace: bool, travelling: set[int] | None) -> tuple[Payload, FastPickler | TracingPickler]:
        converter = Converter(
            self.destination, self.receiver, find_conversion, travelling, self.to_inheriting_ranks, self.reductions
        )
        payload = Payload(converter)
        pickler: FastPickler | TracingPickler
        if trace:
            pickler = payload.tracer = TracingPickler(payload.stream, converter, self.persistent_id)
        else:
            pickler = fast_pickler(payload.stream, converter, self.persistent_id)
        try:
            with self._spawning(payload):
                pickler.write(self.root)
                payload.segments.append((range(payload.stream.tell()), ""))
                for step, location in converter.extras if self.with_extras else ():  # the list grows meanwhile
                    start = payload.stream.tell()
                    if pickler.write(step, location, optional=True):
                        payload.segments.append((range(start, payload.stream.tell()), step.name))
        except BaseException:
            payload.close()
            raise
        return payload, pickler

    def _spawning(self, payload: Payload) -> contextlib.AbstractContextManager[None]:
        if self.destination is Destination.NESTED:
            return contextlib.nullcontext()
        return mp_internals.spawning(_FuturePopen(payload) if self.destination.is_child else None)


class _FuturePopen:
    """Stands in for the processes that will be started, so that one pass is valid for them all."""

    def __init__(self, payload: Payload) -> None:
        self._descriptors = payload.descriptors

    def duplicate_for_child(self, fd: int) -> str:
        # A copy, because a reducer's temporary object may close the original before the child exists.
        token = os.urandom(8).hex()
        self._descriptors[token] = io.FileIO(os.dup(fd))
        return token

    DupFd = Descriptor
