"""A pickler that keeps its own stack, for graphs that the C pickler can't finish.

It writes the same opcodes in the same order, so it visits exactly what pickle visits. But it has no depth
limit, knows the path to every object, and goes on after a culprit in order to find the rest.
It reads each container through a copy, since another thread may change the original meanwhile.
"""

from __future__ import annotations

import enum
import gc
import io
import pickle
import struct
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from spawnsafe._pickling import identities
from spawnsafe._pickling.converter import PROTOCOL, Call, Converter, Note, PersistentId, Reduction, Unsendable
from spawnsafe._pickling.object_path import ObjectPath, StepKind
from spawnsafe._upstream import python_internals

# A chain of this many objects, each made by the reduction of the one before, is taken to have no end.
ENDLESS = 50_000
# About as deep as the C pickler goes on this Python, if nobody has changed the limits.
_PICKLE_DEPTH = 650 if sys.version_info < (3, 12, 3) else 6500
# Smaller parts are of no interest to someone who asks where the bytes are.
_SMALLEST_PART = 2048
_DEEPEST_PART = 16
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


class Role(enum.Enum):
    VISIBLE = enum.auto()  # the location ends at this object
    INNER = enum.auto()  # packaging that a reduction made; the location ends at its owner
    STATE = enum.auto()  # the same, and a dictionary's keys are the owner's attributes


class PickleFailure(NamedTuple):
    location: ObjectPath | None
    subject: type
    error: BaseException


class Part(NamedTuple):
    """Where an object lies in the stream, and which attachments were first met inside it."""

    location: ObjectPath
    stream: range
    attachments: range


Child = tuple[Any, ObjectPath | None, Role]
Frame = Iterator[Child]


class TracingPickler:
    """Writes pickles to one stream, and records their culprits, their largest parts and where each opcode leads."""

    def __init__(self, stream: io.BytesIO, converter: Converter, persistent_id: PersistentId | None) -> None:
        self.culprits: list[PickleFailure] = []
        self.left_out: list[PickleFailure] = []
        self.parts: list[Part] = []
        # The object for which each opcode that runs code was written, by the position after the opcode.
        self.marks: dict[int, ObjectPath | None] = {}
        self._stream, self._write = stream, stream.write
        self._converter, self._persistent_id = converter, persistent_id
        self._memo: dict[int, bytes] = {}
        self._kept: list[object] = []  # keeps the ids in the memo from being used again
        self._unsendable: dict[int, PickleFailure] = {}
        self._old_objects: list[object] = []
        self._old_ids: set[int] = set()
        self._noted_depth = False

    def reached(self) -> Container[int]:
        return self._memo

    def alias(self, stand_ins: Iterable[tuple[object, object]]) -> None:
        """From now on, write each object as a reference to its stand-in, which has been written already."""
        self._memo.update({id(obj): self._memo[id(stand_in)] for obj, stand_in in stand_ins})

    def write(self, obj: Any, location: ObjectPath | None = None, optional: bool = False) -> bool:
        """Write one pickle. An optional one that can't be written gives False, and the caller removes its bytes."""
        start, memoized = self._stream.tell(), len(self._kept)
        self._write(pickle.PROTO + bytes([PROTOCOL]) + pickle.FRAME + bytes(8))
        body = self._stream.tell()
        failure = self._walk(obj, location, optional)
        if failure is not None:
            self.left_out.append(failure)
            self._forget(start, memoized)
            return False
        self._write(pickle.STOP)
        with self._stream.getbuffer() as view:
            struct.pack_into("<Q", view, body - 8, len(view) - body)
        return True

    def _walk(self, root: Any, location: ObjectPath | None, stop_at_failure: bool) -> PickleFailure | None:
        frames: list[Frame] = [iter([(root, location, Role.INNER)])]
        # Beside each frame: its object, location, and start in the stream and among the attachments, and
        # how many of the objects above it in a row were made by this walk.
        opened: list[tuple[Any, ObjectPath | None, int, int, int]] = [(None, None, 0, 0, 0)]
        tell, attachments = self._stream.tell, self._converter.attachments
        while frames:
            try:
                child = next(frames[-1], None)
            except MemoryError:
                raise
            except Exception as error:
                failure = self._fail(*opened[-1][:2], error)
                if stop_at_failure:
                    self._unsendable.update((id(entry[0]), failure) for entry in opened[2:])
                    self._old_objects.append(opened)
                    return failure
                self.culprits.append(failure)
                child = None
            if child is None:
                frames.pop()
                obj, location, start, first, _ = opened.pop()
                if location is not None and location.depth <= _DEEPEST_PART and location.obj is obj:
                    self._measure(location, range(start, tell()), range(first, len(attachments)))
                continue
            obj, location, role = child
            if len(frames) == _PICKLE_DEPTH and location is not None and not self._noted_depth:
                self._noted_depth = True
                self._converter.notes.append(Note("deep", type(obj), location.head or location))
            run = self._count_new(obj, opened[-1][4]) if len(frames) > ENDLESS else 0
            if run > ENDLESS:
                # The walk ends here, since each link of the chain may have more links to give.
                failure = self._fail(obj, _first_of_type(location), Unsendable("endless-reduce"))
                if stop_at_failure:
                    return failure
                self.culprits.append(failure)
                break
            opened.append((obj, location, tell(), len(attachments), run))
            if id(obj) in self._unsendable:
                frames.append(_raising(self._unsendable[id(obj)].error))
            elif id(obj) in identities.references and self._converter.is_like_fork:
                frames.append(self._object(identities.references[id(obj)], location, role))
            else:
                frames.append(_CONTAINERS.get(type(obj), TracingPickler._object)(self, obj, location, role))
        return None

    def _count_new(self, obj: object, run: int) -> int:
        if type(obj) in _CONTAINERS or type(obj) is Call:
            return run
        if not self._old_ids:
            with python_internals.gc_unfrozen():
                self._old_objects.append(objects := gc.get_objects())
            self._old_ids = set(map(id, objects))
        if id(obj) in self._old_ids:
            self._old_ids.discard(id(obj))  # met again, it is a reduction that contains itself
            return 0
        return run + 1

    def _fail(self, obj: object, location: ObjectPath | None, error: BaseException) -> PickleFailure:
        if id(obj) not in self._memo:
            self._memoize(obj)
        return PickleFailure(location, type(obj), error)

    def _measure(self, location: ObjectPath, stream: range, attachments: range) -> None:
        if len(stream) >= _SMALLEST_PART or attachments:
            self.parts.append(Part(location, stream, attachments))

    def _forget(self, position: int, memoized: int) -> None:
        while len(self._kept) > memoized:
            del self._memo[id(self._kept.pop())]
        while self.parts and self.parts[-1].stream.start >= position:
            self.parts.pop()

    def _memoize(self, obj: object) -> None:
        self._memo[id(obj)] = pickle.LONG_BINGET + len(self._kept).to_bytes(4, "little")
        self._kept.append(obj)
        self._write(pickle.MEMOIZE)

    def _memoize_or_reuse(self, obj: object) -> None:
        """Memoize an object. If a cycle through its own arguments has made it already, use that copy."""
        if id(obj) in self._memo:
            self._write(pickle.POP + self._memo[id(obj)])
        else:
            self._memoize(obj)

    def _run(self, opcode: bytes, location: ObjectPath | None) -> None:
        self._write(opcode)
        self.marks[self._stream.tell()] = location

    def _leaf(self, obj: Any) -> bool:
        """Write the object if nothing is to be found inside it."""
        cls = type(obj)
        if id(obj) in self._memo:
            self._write(self._memo[id(obj)])
        elif cls is int and -(2**31) <= obj < 2**31:
            self._write(pickle.BININT + obj.to_bytes(4, "little", signed=True))
        elif obj is None or cls is bool:
            self._write(_CONSTANTS[obj])
        elif id(obj) in identities.references and self._converter.is_like_fork:
            return False
        elif cls is float or cls is int:
            self._write(pickle.dumps(obj, 2)[2:-1])
        elif (cls is str or cls is bytes) and len(obj) < _SMALLEST_PART:
            self._write_blob(obj)
        elif cls is tuple and not obj:
            self._write(pickle.EMPTY_TUPLE)
        else:
            return False
        return True

    def _write_blob(self, obj: str | bytes) -> None:
        data = obj.encode("utf-8", "surrogatepass") if isinstance(obj, str) else obj
        self._write((pickle.BINBYTES8 if data is obj else pickle.BINUNICODE8) + len(data).to_bytes(8, "little"))
        self._write(data)
        self._memoize(obj)

    def _blob(self, obj: str | bytes, location: ObjectPath | None, role: Role) -> Frame:
        self._write_blob(obj)
        yield from ()

    def _elements(self, items: Iterable[Any], location: ObjectPath | None, role: Role, step_kind: StepKind) -> Frame:
        for index, item in enumerate(items):
            if self._leaf(item):
                continue
            if role is Role.VISIBLE:
                yield item, ObjectPath(location, step_kind, index, item), role
            elif type(item) is Call or (role is Role.STATE and type(item) is dict and step_kind is StepKind.ITEM):
                yield item, location, role
            else:
                yield item, ObjectPath(location, StepKind.HELD, index, item), Role.VISIBLE

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], location: ObjectPath | None, role: Role) -> Frame:
        self._write(pickle.MARK)
        for index, (key, value) in enumerate(pairs):
            if not self._leaf(key):
                yield key, ObjectPath(location, StepKind.KEY, index, key), Role.VISIBLE
            if not self._leaf(value):
                step_kind = StepKind.ATTRIBUTE if role is Role.STATE and type(key) is str else StepKind.ITEM
                yield value, ObjectPath(location, step_kind, key, value), Role.VISIBLE
        self._run(pickle.SETITEMS, location)

    def _tuple(self, obj: tuple[Any, ...], location: ObjectPath | None, role: Role) -> Frame:
        self._write(pickle.MARK)
        yield from self._elements(obj, location, role, StepKind.ITEM)
        self._write(pickle.TUPLE)
        self._memoize_or_reuse(obj)

    def _list(self, obj: list[Any], location: ObjectPath | None, role: Role) -> Frame:
        self._write(pickle.EMPTY_LIST)
        self._memoize(obj)
        self._write(pickle.MARK)
        yield from self._elements(obj.copy(), location, role, StepKind.ITEM)
        self._write(pickle.APPENDS)

    def _dict(self, obj: dict[Any, Any], location: ObjectPath | None, role: Role) -> Frame:
        self._write(pickle.EMPTY_DICT)
        self._memoize(obj)
        return self._pairs(obj.copy().items(), location, role)

    def _set(self, obj: set[Any] | frozenset[Any], location: ObjectPath | None, role: Role) -> Frame:
        if type(obj) is set:
            self._write(pickle.EMPTY_SET)
            self._memoize(obj)
        self._write(pickle.MARK)
        yield from self._elements(obj.copy(), location, role, StepKind.MEMBER)
        if type(obj) is set:
            self._run(pickle.ADDITEMS, location)
        else:
            self._run(pickle.FROZENSET, location)
            self._memoize_or_reuse(obj)

    def _object(self, obj: Any, location: ObjectPath | None, role: Role) -> Frame:
        if self._persistent_id is not None and (reference := self._persistent_id(obj)) is not None:
            yield reference, location, Role.INNER
            self._write(pickle.BINPERSID)
            return
        reduction = self._reduce(obj, location)
        if reduction is NotImplemented or isinstance(reduction, str):
            self._run(_by_name(obj, reduction), location)
            self._memoize(obj)
            return
        if not (isinstance(reduction, tuple) and 2 <= len(reduction) <= 6):
            raise Unsendable("bad-reduce")
        function, args, state, items, pairs, setter = reduction + (None,) * (6 - len(reduction))
        if not (callable(function) and isinstance(args, tuple)):
            raise Unsendable("bad-reduce")
        opcode = pickle.REDUCE
        if function is python_internals.NEW_OBJECT and args:
            function, args, opcode = args[0], args[1:], pickle.NEWOBJ
        if not self._leaf(function):
            yield function, ObjectPath(location, StepKind.HELD, None, function), Role.VISIBLE
        if type(obj) is Call and obj.label is not None:
            yield from self._labelled_arguments(args, obj.label, location)
        elif not self._leaf(args):
            yield tuple(args), location, Role.INNER
        self._run(opcode, location)
        self._memoize_or_reuse(obj)
        if items is not None:
            self._write(pickle.MARK)
            yield from self._elements(items, location, Role.VISIBLE, StepKind.ITEM)
            self._run(pickle.APPENDS, location)
        if pairs is not None:
            yield from self._pairs(pairs, location, Role.VISIBLE)
        if state is None:
            return
        if setter is not None:
            if not self._leaf(setter):
                yield setter, ObjectPath(location, StepKind.HELD, None, setter), Role.VISIBLE
            self._write(self._memo[id(obj)])
        if not self._leaf(state):
            if type(state) in (dict, tuple, list):
                yield state, location, Role.STATE
            else:
                yield state, ObjectPath(location, StepKind.HELD, None, state), Role.VISIBLE
        if setter is None:
            self._run(pickle.BUILD, location)
        else:
            self._run(pickle.TUPLE2 + pickle.REDUCE, location)
            self._write(pickle.POP)

    def _labelled_arguments(self, args: tuple[Any, ...], label: str, location: ObjectPath | None) -> Frame:
        self._write(pickle.MARK)
        yield from self._elements(args[:-1], location, Role.INNER, StepKind.ITEM)
        if not self._leaf(args[-1]):
            yield args[-1], ObjectPath(location, StepKind.LABEL, label, args[-1]), Role.VISIBLE
        self._write(pickle.TUPLE)

    def _reduce(self, obj: Any, location: ObjectPath | None) -> Reduction:
        """Find an object's reduction, in the C pickler's order. NotImplemented here means "by name"."""
        self._converter.location = location
        reduction, cls = self._converter.reduce(obj), type(obj)
        if reduction is not NotImplemented or cls is type or cls is types.FunctionType:
            return reduction
        if cls in self._converter.dispatch_table:
            return self._converter.dispatch_table[cls](obj)
        return NotImplemented if issubclass(cls, type) else obj.__reduce_ex__(PROTOCOL)


_CONTAINERS: dict[type, Callable[[TracingPickler, Any, ObjectPath | None, Role], Frame]] = {
    tuple: TracingPickler._tuple,
    list: TracingPickler._list,
    dict: TracingPickler._dict,
    set: TracingPickler._set,
    frozenset: TracingPickler._set,
    str: TracingPickler._blob,
    bytes: TracingPickler._blob,
}


def _by_name(obj: object, name: Reduction) -> bytes:
    """Let the C pickler write, and verify, a reference by name."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, PROTOCOL)
    pickler.fast = True  # no memo: the numbering is the tracing pickler's
    pickler.dispatch_table = {} if name is NotImplemented else {type(obj): lambda _: name}
    pickler.dump(obj)
    data = stream.getvalue()[2:-1]
    return data[9:] if data.startswith(pickle.FRAME) else data


def _raising(error: BaseException) -> Frame:
    yield from ()
    raise error


def _first_of_type(location: ObjectPath | None) -> ObjectPath | None:
    """Return where an endless chain begins: the outermost object of the type that it ends in."""
    first = location
    while first is not None and location is not None:
        if type(location.obj) is type(first.obj):
            first = location
        location = location.parent
    return first
