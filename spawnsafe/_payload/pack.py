"""Turns an object graph into a payload: the fast way if that works, the careful way if not."""

from __future__ import annotations

import contextlib
import io
import os
from dataclasses import dataclass, field
from typing import Any

from spawnsafe import _upstream
from spawnsafe._payload import collector, fast
from spawnsafe._payload.conversions import find_conversion
from spawnsafe._payload.converter import Converter, Destination, Note
from spawnsafe._payload.homes import Homes
from spawnsafe._payload.load import Descriptor
from spawnsafe._payload.walker import Failure, Walker


@dataclass
class Payload:
    """The pickles of one pass, and what travels beside them. Nothing has been shared or moved yet."""

    converter: Converter
    stream: io.BytesIO = field(default_factory=io.BytesIO)
    # Where the root's pickle lies in the stream, then each extra's, with a name for the extra.
    segments: list[tuple[range, str]] = field(default_factory=list)
    descriptors: dict[str, io.FileIO] = field(default_factory=dict)
    # Only after a careful pass: paths, sizes and culprits.
    walker: Walker | None = None
    # Why the same graph could not go by value, if it goes by names that the receiver may not have.
    doubts: list[Failure] = field(default_factory=list)

    @property
    def attachments(self) -> list[Any]:
        return [thing for _, thing in self.converter.attachments.values()]

    @property
    def notes(self) -> list[Note]:
        return self.converter.notes

    @property
    def culprits(self) -> list[Failure]:
        return self.walker.culprits if self.walker else []

    def close(self) -> None:
        for descriptor in self.descriptors.values():
            descriptor.close()


@dataclass
class Packer:
    root: Any
    destination: Destination
    homes: Homes
    with_extras: bool = True
    persistent_id: fast.PersistentId | None = None

    def pack(self, careful: bool = False) -> Payload:
        """Raises nothing for what can't be sent: see the payload's culprits."""
        with collector.held_back():
            if not careful and not fast.can_overflow_stack():
                with contextlib.suppress(Exception):
                    return self._link_weak_references(careful=False)
            payload = self._link_weak_references(careful=True)
        if payload.culprits and payload.converter.distrusted_a_name and not self.homes.trusting:
            return self._try_names(payload)
        return payload

    def _try_names(self, refused: Payload) -> Payload:
        """Plain pickle would send names here, and the script may well load those modules again."""
        doubting = self.homes
        self.homes = Homes(doubting.script, trusting=True, trusts_main=self.destination.outlives_process)
        payload = self.pack(careful=True)
        if payload.culprits:
            payload.close()
            self.homes = doubting
            return refused
        refused.close()
        payload.doubts = refused.culprits
        return payload

    def _link_weak_references(self, careful: bool) -> Payload:
        """Whether a weak reference's target travels is known only after a whole pass, so that takes two."""
        payload, pickler = self._one_pass(careful, travelling=None)
        targets = payload.converter.weak_targets
        if not targets:
            return payload
        payload.close()
        reached = pickler.reached()
        return self._one_pass(careful, {key for key in targets if key in reached})[0]

    def _one_pass(self, careful: bool, travelling: set[int] | None) -> tuple[Payload, fast.FastPickler | Walker]:
        converter = Converter(self.destination, self.homes, find_conversion, travelling)
        payload = Payload(converter)
        pickler: fast.FastPickler | Walker
        if careful:
            pickler = payload.walker = Walker(payload.stream, converter, self.persistent_id)
        else:
            pickler = fast.fast_pickler(payload.stream, converter, self.persistent_id)
        try:
            with self._spawning(payload):
                pickler.write(self.root)
                payload.segments.append((range(payload.stream.tell()), ""))
                for step, trail in converter.extras if self.with_extras else ():  # the list grows meanwhile
                    start = payload.stream.tell()
                    if pickler.write(step, trail, optional=True):
                        payload.segments.append((range(start, payload.stream.tell()), step.name))
        except BaseException:
            payload.close()
            raise
        return payload, pickler

    def _spawning(self, payload: Payload) -> contextlib.AbstractContextManager[None]:
        if self.destination is Destination.NESTED:
            return contextlib.nullcontext()
        return _upstream.spawning(_FuturePopen(payload) if self.destination.is_child else None)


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
