"""Turns an object graph into a payload: with the C pickler if that works, else with the tracing pickler."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from spawnsafe._base.gc_pause import gc_paused
from spawnsafe._pickling import containers, identities, nested, reducers
from spawnsafe._pickling.converter import (
    PROTOCOL,
    Call,
    Conversion,
    Converter,
    Note,
    OptionalStep,
    PersistentId,
    Unsendable,
)
from spawnsafe._pickling.destination import TORCH_START, Destination, Start
from spawnsafe._pickling.load import Descriptor
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._pickling.reducers import inferred
from spawnsafe._pickling.tolerant_load import step_marker
from spawnsafe._pickling.tracing_pickler import PickleFailure, TracingPickler
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._upstream import mp_internals

# Before 3.12 only the recursion limit stands between the C pickler and the end of the stack.
_SAFE_RECURSION_LIMIT = 10_000


def can_overflow_stack() -> bool:
    return sys.version_info < (3, 12) and sys.getrecursionlimit() > _SAFE_RECURSION_LIMIT


class FastPickler(pickle.Pickler):
    """The C pickler, with the conversions and with the tracing pickler's methods."""

    def __init__(self, stream: io.BytesIO, converter: Converter, copies: dict[int, Any]) -> None:
        self._copies = copies  # what is written in place of containers, by their ids
        self.reducer_override = converter.reduce  # type: ignore[method-assign]
        self.dispatch_table = converter.dispatch_table
        super().__init__(stream, PROTOCOL)

    def write(self, obj: Any, location: ObjectPath | None = None, optional: bool = False) -> bool:
        if optional:
            self._copies[id(obj)] = None  # this very list must be in the memo, where it marks the start of its step
        try:
            self.dump(obj)
        except Exception as error:
            if not optional or isinstance(error, RecursionError | MemoryError):
                raise
            memo = self.memo.copy()
            end = memo[id(obj)][0]
            self.memo = {key: entry for key, entry in memo.items() if entry[0] < end}
            return False
        return True

    def reached(self) -> Container[int]:
        return self.memo.copy().keys() | self._copies.keys()

    def alias(self, stand_ins: Iterable[tuple[object, object]]) -> None:
        """From now on, write each object as a reference to its stand-in, which has been written already."""
        memo = self.memo.copy()
        for obj, stand_in in stand_ins:
            memo[id(obj)] = memo.pop(id(stand_in))[0], obj
            self._copies[id(obj)] = None
        self.memo = memo


class _HookedPickler(FastPickler):
    """The same with a `persistent_id`. That costs a call for every object, so only a pickler that needs it has one."""

    # This hides the base's descriptor, which is read-only in Python 3.13.0 and forgotten by `__init__` before that.
    persistent_id: Any = None

    def __init__(self, stream: io.BytesIO, converter: Converter, copies: dict[int, Any], hook: PersistentId) -> None:
        self.persistent_id = hook
        super().__init__(stream, converter, copies)


class NotInherited(NamedTuple):
    """A piece of the parent's state that is not in a payload."""

    kind: str
    path: str
    subject: type | None = None
    # Whether the project's code may well use it, so that a launch should warn.
    matters: bool = True


@dataclass
class Payload:
    """The pickles of one pass, and what travels beside them. Nothing has been shared or moved yet."""

    converter: Converter
    stream: io.BytesIO = field(default_factory=io.BytesIO)
    # Where the root's pickle lies in the stream, then each optional step's, with the name to report if it fails.
    segments: list[tuple[range, str]] = field(default_factory=list)
    descriptors: dict[str, io.FileIO] = field(default_factory=dict)
    # The tracing pickler, if it made this payload. It has the paths, sizes and culprits.
    tracer: TracingPickler | None = None
    # Why the same graph could not go by value, if it goes by names that the receiver may not have.
    doubts: list[PickleFailure] = field(default_factory=list)
    not_inherited: list[NotInherited] = field(default_factory=list)
    # The kinds of note that the pickles up to the end of the root gave rise to.
    root_notes: set[str] = field(default_factory=set)
    # How many of the attachments and of the descriptors belong to the pickles up to the end of the root.
    root_attachments: int = 0
    root_descriptors: int = 0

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


class Writer:
    """Writes the pickles of one payload. They share a memo, so an object that several of them hold stays one."""

    def __init__(self, payload: Payload, trace: bool, persistent_id: PersistentId | None = None) -> None:
        self.payload, stream, converter = payload, payload.stream, payload.converter
        self.pickler: FastPickler | TracingPickler
        if trace:
            self.pickler = payload.tracer = TracingPickler(stream, converter, persistent_id)
            return
        copies: dict[int, Any] = {}
        hook = containers.copier(copies) if converter.destination.is_child and containers.may_change() else None
        hook = persistent_id or (identities.add_to(hook) if converter.is_like_fork else hook)
        self.pickler = (
            _HookedPickler(stream, converter, copies, hook) if hook else FastPickler(stream, converter, copies)
        )

    def write_root(self, root: Any) -> None:
        start = self.payload.stream.tell()
        self.pickler.write(root)
        nested.note_conversions(self.payload.converter)
        self.payload.segments.insert(0, (range(start, self.payload.stream.tell()), ""))
        self.payload.root_notes = {note.kind for note in self.payload.notes}
        self.payload.root_attachments = len(self.payload.converter.attachments)
        self.payload.root_descriptors = len(self.payload.descriptors)

    def write_optional(self, optional: OptionalStep) -> None:
        """Write an optional step. If it is left out, the tracing pickler must make the payload, to say where it was."""
        if not self._write_step(optional.step, optional.step.name, optional.location) and not self.payload.tracer:
            raise Unsendable("unpicklable")

    def try_write(self, step: Any, name: str) -> bool:
        """Write a step, or leave no trace of it and return False. A step without a name may fail to load silently."""
        written = self._write_step(step, name)
        if not written and self.payload.tracer:
            self.payload.tracer.left_out.pop()  # the caller says so, if it matters
        return written

    def _write_step(self, step: Any, name: str, location: ObjectPath | None = None) -> bool:
        stream, roll_back = self.payload.stream, self.payload.converter.savepoint()
        start = stream.tell()
        # A list is memoized before its items.
        if written := self.pickler.write([step_marker(start), step], location, optional=True):
            self.payload.segments.append((range(start, stream.tell()), name))
        else:
            stream.truncate(stream.seek(start))
            roll_back()
        return written


class State(Protocol):
    """The parent's state, as `_state.parent_state` offers it."""

    def before_import(self, is_trial: bool) -> Callable[[], Any]:
        """Return what a child must call before it imports the script. For a trial, nothing here may change."""

    def write(self, packer: Packer, writer: Writer) -> None:
        """Write the state, with the packer's root and the optional steps in their place."""


@dataclass
class Packer:
    """Packs one object graph, in as many passes as that takes."""

    root: Any
    destination: Destination
    receiver: ReceiverImports
    with_optional_steps: bool = True
    persistent_id: PersistentId | None = None
    start: Start = TORCH_START
    reductions: dict[Any, Any] = field(default_factory=dict)
    state: State | None = None
    find_conversion: Callable[[type, Converter], Conversion | None] = reducers.find_conversion
    on_conversion: Callable[[str, Any, Converter], None] | None = None
    # Gives steps to end a payload with. One that can't be written or loaded is left out without a word.
    last_steps: Callable[[Payload], list[Call]] | None = None

    def pack(self, trace: bool = False) -> Payload:
        """Return the payload. What can't be sent raises nothing, and is among the payload's culprits."""
        with gc_paused():
            if not trace and not can_overflow_stack():
                with contextlib.suppress(Exception):
                    return self._link_weak_references(trace=False)
            payload = self._link_weak_references(trace=True)
        if payload.culprits and payload.converter.distrusted_a_name and not self.receiver.trusting:
            return self._try_names(payload)
        return payload

    def new_payload(self, stream: io.BytesIO, travelling: set[int] | None = None) -> Payload:
        converter = Converter(
            self.destination, self.receiver, self.find_conversion, travelling, self.start, self.reductions
        )
        converter.on_conversion = self.on_conversion
        return Payload(converter, stream, descriptors=converter.descriptors)

    def _try_names(self, refused: Payload) -> Payload:
        """Pack again with names, as plain pickle would: the script may well load those modules again."""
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
        """Pack, and pack again if there are weak references: only a whole pass shows which targets travel."""
        writer = self._one_pass(trace, travelling=None)
        known: dict[int, object] = {}
        travelling: set[int] = set()
        for _ in range(2):  # what the second pass sends for a weak reference may hold more of them
            if not (new := writer.payload.converter.weak_targets.keys() - known.keys()):
                break
            writer.payload.close()
            known |= writer.payload.converter.weak_targets
            travelling.update(filter(writer.pickler.reached().__contains__, new))
            writer = self._one_pass(trace, travelling)
        return writer.payload

    def _one_pass(self, trace: bool, travelling: set[int] | None) -> Writer:
        payload = self.new_payload(io.BytesIO(), travelling)
        writer = Writer(payload, trace, self.persistent_id)
        try:
            with self._spawning(payload), nested.converting(payload.converter, self._pack_nested):
                self._write(writer) if self.state is None else self.state.write(self, writer)
        except BaseException:
            payload.close()
            raise
        if not trace and payload.converter.is_like_fork and identities.enable_if_nan(payload.stream):
            payload.close()
            return self._one_pass(trace, travelling)
        return writer

    def _write(self, writer: Writer) -> None:
        converter = writer.payload.converter
        writer.write_root(self.root)
        while self.with_optional_steps:
            known = len(converter.code)
            if self.destination is Destination.CHILD:
                converter.location = None
                converter.add_optional(inferred.for_child(converter))
            for optional in converter.unwritten_optional_steps():
                writer.write_optional(optional)
            if len(converter.code) == known:  # or the optional steps have brought code, which may read more globals
                break
        converter.on_conversion = None
        for step in self.last_steps(writer.payload) if self.last_steps else ():
            writer.try_write(step, "")

    def _pack_nested(self, obj: Any, destination: Destination, record: nested.Record) -> bytes:
        payload = Packer(obj, destination, self.receiver, start=self.start, on_conversion=record.add_conversion).pack()
        if payload.culprits:
            raise payload.culprits[0].error
        record.add_code(payload.converter.code)
        return payload.stream.getvalue()

    def _spawning(self, payload: Payload) -> contextlib.AbstractContextManager[None]:
        if self.destination is Destination.NESTED:
            return contextlib.nullcontext()
        return mp_internals.spawning(_FuturePopen(payload) if self.destination.is_child else None)


class _FuturePopen:
    """Stands in for the processes that will be started, so that one pass is valid for them all."""

    def __init__(self, payload: Payload) -> None:
        self._descriptors = payload.descriptors

    def duplicate_for_child(self, fd: int) -> str:
        # Two payloads then have the same token only for the same file, so their bytes can be compared.
        status = os.fstat(fd)
        token = f"{len(self._descriptors)}:{status.st_dev}:{status.st_ino}"
        # A copy, because a reducer's temporary object may close the original before the child exists.
        self._descriptors[token] = io.FileIO(os.dup(fd))
        return token

    DupFd = Descriptor
