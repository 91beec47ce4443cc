"""What reducers are written with: calls made while loading, refusals, and the state of one pickling pass."""

from __future__ import annotations

import copyreg
import enum
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from spawnsafe import _rebuild
from spawnsafe._pickling import load
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._upstream import mp_internals

# torch's launcher uses 4. Under 5, a read-only array would arrive read-only.
PROTOCOL = 4
PersistentId = Callable[[Any], Any]
# What `__reduce__` returns, or NotImplemented to leave an object to pickle.
Reduction = Any


class Call:
    """Loads as `function(*args)`. In a path, `label` stands for the last argument."""

    __slots__ = ("args", "function", "label")

    def __init__(self, function: Callable[..., Any], *args: Any, label: str | None = None) -> None:
        self.function, self.args, self.label = function, args, label

    @property
    def name(self) -> str:
        """What to call a step where no path leads up to it."""
        label = self.label or ""
        return f"<{type(self.args[0]).__name__}>{label}" if label.startswith(".") else label

    def __reduce__(self) -> Reduction:
        return self.function, self.args


def labelled(label: str, value: Any) -> Call:
    return Call(_rebuild.last, value, label=label)


def then(function: Callable[..., Any], args: tuple[Any, ...], setter: Callable[..., Any], state: Any) -> Reduction:
    """Make an object, and only then load its state, which may therefore refer back to it."""
    return function, args, state, None, None, setter


class Unsendable(pickle.PicklingError):
    """Raised by a conversion that knows a copy would not mean what the original means."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"cannot send this object: {kind}")
        self.kind = kind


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
    location: ObjectPath | None
    name: str | None = None


class Extra(NamedTuple):
    """A step that torch would not have sent. It loads after the rest, and is left out if it can't go."""

    step: Call
    location: ObjectPath | None


class Converter:
    def __init__(
        self,
        destination: Destination,
        receiver: ReceiverImports,
        find_conversion: Callable[[type, Converter], Conversion | None],
        travelling: set[int] | None = None,
        to_inheriting_ranks: bool = False,
        reductions: dict[int, Any] | None = None,
    ) -> None:
        # True for the ranks of a launch with `inherit`, and never for workers.
        self.to_inheriting_ranks = to_inheriting_ranks
        # Shared by the passes over one graph.
        self.reductions = {} if reductions is None else reductions
        self.destination, self.receiver = destination, receiver
        self.find_conversion = find_conversion
        # The ids of the weak references' targets that an earlier pass found in the graph.
        self.travelling = travelling
        self.weak_targets: dict[int, object] = {}
        self.dispatch_table: dict[type, Any] = dict(copyreg.dispatch_table)
        if not destination.outlives_process:
            self.dispatch_table.update(mp_internals.forking_reducers())
        self.conversions: dict[type, Conversion | None] = {}
        self.notes: list[Note] = []
        self.extras: list[Extra] = []
        self.attachments: dict[object, tuple[int, Any]] = {}
        # Set when something goes by value that plain pickle would have sent by name.
        self.distrusted_a_name = False
        # Where the pass is. Only the tracing pickler knows.
        self.location: ObjectPath | None = None
        self._once: dict[object, Any] = {}

    def reduce(self, obj: Any) -> Reduction:
        cls = type(obj)
        try:
            conversion = self.conversions[cls]
        except KeyError:
            conversion = self.conversions[cls] = self.find_conversion(cls, self)
        return NotImplemented if conversion is None else conversion(obj, self)

    def note(self, kind: str, obj: object, name: str | None = None) -> None:
        self.notes.append(Note(kind, type(obj), self.location, name))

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
        self.extras.extend(Extra(step, self.location) for step in steps)
        return []

    def attach(self, key: object, thing: Any) -> Reduction:
        """Leave something out of the stream, for the transport to hand over in its own way."""
        index, _ = self.attachments.setdefault(key, (len(self.attachments), thing))
        return load.attached, (index,)
