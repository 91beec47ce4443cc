"""The tools that reducers are written with, and the state of one pickling pass."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from spawnsafe import _rebuild
from spawnsafe._pickling import load
from spawnsafe._pickling.containers import listed_reduction, with_items
from spawnsafe._pickling.destination import TORCH_START, Destination, Start
from spawnsafe._pickling.object_path import ObjectPath
from spawnsafe._project.origin import is_core
from spawnsafe._project.reachable import ReachableCode
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._upstream import mp_internals

# What multiprocessing uses before Python 3.14. Only arrays differ under 5, and their reducer allows for that.
PROTOCOL = 4
# Packages that a child has in any case, and whose pickling hooks only read.
ALWAYS_IMPORTED = frozenset({"torch", "numpy", "spawnsafe"})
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
        """The name of this step in a report that has no path for it."""
        label = self.label or ""
        return f"<{type(self.args[0]).__name__}>{label}" if label.startswith(".") else label

    def __reduce__(self) -> Reduction:
        return self.function, self.args


def labelled(label: str, value: Any) -> Call:
    """Wrap a value so that paths show it under this label."""
    return Call(_rebuild.last, value, label=label)


def then(function: Callable[..., Any], args: tuple[Any, ...], setter: Callable[..., Any], state: Any) -> Reduction:
    """Return a reduction that makes an object first and loads its state afterwards, so the state may refer to it."""
    return function, args, state, None, None, setter


def by_fields(obj: object, state: Any) -> Reduction:
    """Return a reduction that gives these attributes to an empty instance of the object's class."""
    return then(_rebuild.blank, (type(obj), (), {}), _rebuild.set_fields, state)


class Unsendable(pickle.PicklingError):
    """Raised by a conversion that knows a copy would not mean what the original means."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"cannot send this object: {kind}")
        self.kind = kind


Conversion = Callable[[Any, "Converter"], Reduction]


def first_of(*conversions: Conversion | None) -> Conversion | None:
    """Return a conversion that tries these in turn, until one gives something other than NotImplemented."""
    if len(chain := list(filter(None, conversions))) < 2:
        return chain[0] if chain else None

    def convert(obj: Any, converter: Converter) -> Reduction:
        for conversion in chain:
            if (reduction := conversion(obj, converter)) is not NotImplemented:
                return reduction
        return NotImplemented

    return convert


class Note(NamedTuple):
    """A conversion that was made, or something that the user should hear of."""

    kind: str
    subject: type
    location: ObjectPath | None
    name: str | None = None


class OptionalStep(NamedTuple):
    """A step that torch would not have sent. It loads after the rest, and is left out if it can't be sent."""

    step: Call
    location: ObjectPath | None


class _Answer(NamedTuple):
    """What a user's pickling hook returned or raised."""

    # The object and the hook are kept so that their ids are not used again.
    obj: Any
    hook: Callable[[Any], Any] | None
    value: Any
    raised: bool


class Converter:
    """Finds and applies the conversion for each object in one pass, and collects what the pass learns."""

    def __init__(
        self,
        destination: Destination,
        receiver: ReceiverImports,
        find_conversion: Callable[[type, Converter], Conversion | None],
        travelling: set[int] | None = None,
        start: Start = TORCH_START,
        reductions: dict[Any, Any] | None = None,
    ) -> None:
        self.destination, self.receiver, self.start = destination, receiver, start
        # Whether objects must arrive as fork would have left them, even where pickle gives something else.
        self.is_like_fork = start.has_parents_state and destination.is_child
        # What a user's `__reduce_ex__` is told. torch.save says 2.
        self.protocol = 2 if destination is Destination.FILE else PROTOCOL
        # The answers of users' hooks, by the ids of the object and the hook. All passes over one graph share them.
        self.reductions = {} if reductions is None else reductions
        self.find_conversion = find_conversion
        self.conversions: dict[type, Conversion | None] = {}
        self.dispatch_table: dict[type, Any] = dict(copyreg.dispatch_table)
        if not destination.outlives_process:
            self.dispatch_table.update(mp_internals.forking_reducers())

        # What the pass produces beside the stream.
        self.notes: list[Note] = []
        self.met_types: set[type] = set()
        self.attachments: dict[object, tuple[int, Any]] = {}
        self.descriptors: dict[str, io.FileIO] = {}
        self.optional_steps: list[OptionalStep] = []
        self._written_optional_steps = 0
        # True while steps are written that the receiver probably never needs. They must change nothing, here or there.
        self.speculating = False
        # True while any optional step is written.
        self.in_optional_step = False
        # The path to the object being reduced. Only the tracing pickler knows it.
        self.location: ObjectPath | None = None
        # Set when something goes by value that plain pickle would have sent by name.
        self.distrusted_a_name = False

        # Weak references: the targets met in this pass, and the ids of those that an earlier pass found in the graph.
        self.weak_targets: dict[int, object] = {}
        self.travelling = travelling
        # The functions and classes that a child gets, and whether each came only as the class of an instance.
        self.code: list[tuple[Any, bool]] = []
        self.reachable = ReachableCode(start.packages)
        # Is told of each conversion of the root, with its kind.
        self.on_conversion: Callable[[str, Any, Converter], None] | None = None
        # The packages that the receiver has in any case. It is None if speculative steps may import any.
        self.imported_anyway: Container[str] | None = None
        self._cache: dict[object, Any] = {}

    def reduce(self, obj: Any) -> Reduction:
        cls = type(obj)
        try:
            conversion = self.conversions[cls]
        except KeyError:
            conversion = self.conversions[cls] = self.find_conversion(cls, self)
            self.met_types.add(cls)
        return NotImplemented if conversion is None else conversion(obj, self)

    def ask(self, obj: Any, hook: Callable[[Any], Any] | None = None) -> Any:
        """Call `hook(obj)`, or else the object's `__reduce_ex__`, once for all passes: a hook may have side effects."""
        answer = self.reductions.get(key := (id(obj), id(hook)))
        if answer is None:
            descriptors = len(self.descriptors)
            try:
                value = listed_reduction(lambda: obj.__reduce_ex__(self.protocol) if hook is None else hook(obj))
                answer = _Answer(obj, hook, value, False)
            # These two tell of the pass, and not of the object. With its stack full, Python 3.15 can't match a tuple.
            except RecursionError:
                raise
            except MemoryError:
                raise
            except Exception as error:
                answer = _Answer(obj, hook, error, True)
            if len(self.descriptors) == descriptors:  # a descriptor that the hook took is good for this pass only
                self.reductions[key] = answer
        if answer.raised:
            raise answer.value
        return with_items(answer.value, iter)

    def check_import(self, module: str) -> None:
        """Refuse a speculative step that would make the receiver import a package which the script does not."""
        if self.speculating and self.imported_anyway is not None and not is_core(module):
            package = module.partition(".")[0]
            if package not in self.imported_anyway and package not in (*ALWAYS_IMPORTED, *_rebuild.MAIN_NAMES):
                raise Unsendable("live-only")

    def note(self, kind: str, obj: object, name: str | None = None) -> None:
        if self.on_conversion is not None and not self.in_optional_step:
            self.on_conversion(kind, obj, self)
        self.notes.append(Note(kind, type(obj), self.location, name))

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Return `make()`, which is called only the first time that this pass meets the key."""
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def add_optional(self, steps: list[Call]) -> list[Call]:
        """Set steps aside as optional. If the destination allows none, return them to be sent in place."""
        if not self.destination.has_attachments:
            return steps
        self.optional_steps.extend(OptionalStep(step, self.location) for step in steps)
        return []

    def unwritten_optional_steps(self) -> Iterator[OptionalStep]:
        """Yield each optional step once, including those that writing the earlier ones adds."""
        self.in_optional_step = True
        while self._written_optional_steps < len(self.optional_steps):
            self._written_optional_steps += 1
            yield self.optional_steps[self._written_optional_steps - 1]
        self.in_optional_step = False

    def savepoint(self) -> Callable[[], None]:
        """Return a function that forgets what the pass collects from now on, for a step that can't be written."""
        growing: list[Any] = [self.notes, self.optional_steps, self.attachments, self._cache]
        sizes = list(map(len, growing))

        def roll_back() -> None:
            for collection, size in zip(growing, sizes, strict=True):
                while len(collection) > size:
                    collection.popitem() if isinstance(collection, dict) else collection.pop()

        return roll_back

    def attach(self, key: object, thing: Any) -> Reduction:
        """Leave something out of the stream, for the transport to hand over in its own way."""
        index, _ = self.attachments.setdefault(key, (len(self.attachments), thing))
        return load.attached, (index,)
