"""One pass over an object graph: picks each object's conversion and collects what the pass has found."""

from __future__ import annotations

import copyreg
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from spawnsafe import _upstream
from spawnsafe._payload import load
from spawnsafe._payload.call import Call, Reduction
from spawnsafe._payload.homes import Homes

if TYPE_CHECKING:
    from spawnsafe._payload.trail import Trail

Conversion = Callable[[Any, "Converter"], Reduction]


class Destination(enum.Enum):
    CHILD = enum.auto()  # a process that is being started
    FORKED_CHILD = enum.auto()  # one that inherits this process, but gets a copy of the objects
    PARENT = enum.auto()  # results and exceptions, read after the sender has gone
    MESSAGE = enum.auto()  # a queue or a pipe
    NESTED = enum.auto()  # inside multiprocessing's own pickle of a process that is being started
    BYTES = enum.auto()  # plain pickle, for an unknown reader
    FILE = enum.auto()  # a checkpoint

    @property
    def is_child(self) -> bool:
        return self in (Destination.CHILD, Destination.FORKED_CHILD)

    @property
    def has_attachments(self) -> bool:
        """Whether we do the loading, and so can hand things over beside the stream."""
        return self.is_child or self is Destination.PARENT

    @property
    def outlives_process(self) -> bool:
        return self in (Destination.BYTES, Destination.FILE)


class Note(NamedTuple):
    """A conversion that was made, or something that the user should hear of."""

    kind: str
    subject: type
    trail: Trail | None
    name: str | None = None


class Extra(NamedTuple):
    """A step that torch would not have sent. It loads after the rest, and is left out if it can't go."""

    step: Call
    trail: Trail | None


class Converter:
    def __init__(
        self,
        destination: Destination,
        homes: Homes,
        find_conversion: Callable[[type, Converter], Conversion | None],
        travelling: set[int] | None = None,
    ) -> None:
        self.destination, self.homes = destination, homes
        self.find_conversion = find_conversion
        # The ids of the weak references' targets that an earlier pass found in the graph.
        self.travelling = travelling
        self.weak_targets: dict[int, object] = {}
        self.dispatch_table: dict[type, Any] = dict(copyreg.dispatch_table)
        if not destination.outlives_process:
            self.dispatch_table.update(_upstream.forking_reducers())
        self.conversions: dict[type, Conversion | None] = {}
        self.notes: list[Note] = []
        self.extras: list[Extra] = []
        self.attachments: dict[object, tuple[int, Any]] = {}
        # Set when something goes by value that plain pickle would have sent by name.
        self.distrusted_a_name = False
        # Where the pass is. Only the walker knows.
        self.trail: Trail | None = None
        self._once: dict[object, Any] = {}

    def reduce(self, obj: Any) -> Reduction:
        cls = type(obj)
        try:
            conversion = self.conversions[cls]
        except KeyError:
            conversion = self.conversions[cls] = self.find_conversion(cls, self)
        return NotImplemented if conversion is None else conversion(obj, self)

    def note(self, kind: str, obj: object, name: str | None = None) -> None:
        self.notes.append(Note(kind, type(obj), self.trail, name))

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """The same object for the same key, which pickle's memo then turns into one object over there."""
        if key not in self._once:
            self._once[key] = make()
        return self._once[key]

    def is_new(self, key: object) -> bool:
        new = key not in self._once
        self._once.setdefault(key, None)
        return new

    def best_effort(self, steps: list[Call]) -> list[Call]:
        """Set steps aside as extras. Where there can be none they are returned, to be sent in place."""
        if not self.destination.has_attachments:
            return steps
        self.extras.extend(Extra(step, self.trail) for step in steps)
        return []

    def attach(self, key: object, thing: Any) -> Reduction:
        """Leave something out of the stream, for the transport to hand over in its own way."""
        index, _ = self.attachments.setdefault(key, (len(self.attachments), thing))
        return load.attached, (index,)
