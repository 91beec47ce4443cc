"""Gives the conversions to pickles that an object's own hook makes, while a payload for a child is packed.

Such a pickle reaches ours as bytes. So for the length of a pack, `pickle.dumps`, `pickle.dump` and ForkingPickler are
wrapped. They act as ever in other threads, and whenever the plain pickle is one that the child can load.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import io
import pickle
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

from spawnsafe._pickling.converter import Call, Converter
from spawnsafe._pickling.destination import Destination
from spawnsafe._project.receiver_imports import resolves


class Record:
    """What hooks have put in their pickles. Later passes have the hooks' answers, and so don't see it happen."""

    def __init__(self) -> None:
        self.code: dict[int, tuple[Any, bool]] = {}
        self.conversions: dict[tuple[str, int], tuple[str, Any]] = {}
        self.has_unconverted_failure = False

    def add_code(self, code: Iterable[tuple[Any, bool]]) -> None:
        self.code.update((id(entry[0]), entry) for entry in code)

    def add_conversion(self, kind: str, obj: Any, converter: Converter) -> None:
        self.conversions[kind, id(obj)] = kind, obj


# Pickles an object with the conversions.
Pack = Callable[[Any, Destination, Record], bytes]
# While this thread packs: `_pickled`, bound to that pass.
_outer: contextvars.ContextVar[Callable[..., bytes] | None] = contextvars.ContextVar("outer", default=None)


class _PlainPickler(pickle.Pickler):
    """Pickles as ever, and keeps the functions and classes that it meets."""

    def __init__(self, file: io.BytesIO, *args: Any, **kwargs: Any) -> None:
        super().__init__(file, *args, **kwargs)
        self.code: list[Any] = []
        self.instance_classes: set[type] = set()

    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), type | types.FunctionType):
            self.code.append(obj)
        self.instance_classes.add(type(obj))
        return NotImplemented


def _pickled(
    converter: Converter, pack: Pack, destination: Destination, obj: Any, /, *args: Any, **kwargs: Any
) -> bytes:
    record = converter.reductions[Record]
    pickler = _PlainPickler(stream := io.BytesIO(), *args, **kwargs)
    if destination is Destination.NESTED:
        pickler.dispatch_table = ForkingPickler(stream).dispatch_table
    try:
        pickler.dump(obj)
    except Exception:
        # Under torch's start a hook must see pickle's own error: it may be asking what can be pickled.
        record.has_unconverted_failure = not converter.start.has_parents_state
        if converter.start.has_parents_state:
            with contextlib.suppress(Exception):
                return pack(obj, destination, record)
        raise
    if any(resolves(each) and not converter.receiver.can_import(each) for each in pickler.code):
        with contextlib.suppress(Exception):  # the child may have the name after all
            return pack(obj, destination, record)
    record.add_code((each, each in pickler.instance_classes) for each in pickler.code)
    return stream.getvalue()


def _for_a_hook() -> Callable[..., bytes] | None:
    """Return what pickles for this thread's pack, unless the wrapper that asks was called by spawnsafe itself."""
    frame: Any = inspect.currentframe()
    return None if str(frame.f_back.f_back.f_globals.get("__name__")).startswith("spawnsafe.") else _outer.get()


def _dumps(stock: Any, obj: Any, *args: Any, **kwargs: Any) -> bytes:
    if (pickled := _for_a_hook()) is None:
        return stock(obj, *args, **kwargs)
    return pickled(Destination.BYTES, obj, *args, **kwargs)


def _dump(stock: Any, obj: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    if (pickled := _for_a_hook()) is None or type(file) is not io.BytesIO:  # a real file has other readers
        return stock(obj, file, *args, **kwargs)
    file.write(pickled(Destination.BYTES, obj, *args, **kwargs))
    return None


def _forking_dumps(stock: Any, cls: type, obj: Any, protocol: int | None = None) -> memoryview:
    if (pickled := _for_a_hook()) is None or cls is not ForkingPickler:  # a subclass has its own reducers
        return stock.__func__(cls, obj, protocol)
    return memoryview(pickled(Destination.NESTED, obj, protocol))


def _forking_dump(pickler: ForkingPickler, obj: Any) -> None:
    if (pickled := _for_a_hook()) is not None and type(pickler) is ForkingPickler:
        obj = Call(pickle.loads, pickled(Destination.NESTED, obj))  # the pickler does not tell its file
    super(ForkingPickler, pickler).dump(obj)


class _Patches:
    """Keeps the wrappers in place for as long as any thread is packing."""

    def __init__(self) -> None:
        self._lock, self._users, self._undo = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            self._replace(pickle, "dumps", functools.partial(_dumps, pickle.dumps))
            self._replace(pickle, "dump", functools.partial(_dump, pickle.dump))
            self._replace(ForkingPickler, "dumps", classmethod(functools.partial(_forking_dumps, ForkingPickler.dumps)))
            self._replace(ForkingPickler, "dump", _forking_dump)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _replace(self, owner: Any, name: str, wrapper: Any) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, wrapper)


_patches = _Patches()


@contextlib.contextmanager
def converting(converter: Converter, pack: Pack) -> Iterator[None]:
    """Wrap the picklers for one pass, if that is for a new child."""
    if converter.destination is not Destination.CHILD:
        yield
        return
    answers = converter.reductions
    record = answers.setdefault(Record, Record())
    if record.has_unconverted_failure and converter.start.has_parents_state:  # such a hook may succeed now
        record.has_unconverted_failure = False
        for key in [key for key, answer in answers.items() if answer is not record and answer.raised]:
            del answers[key]
    token = _outer.set(functools.partial(_pickled, converter, pack))
    try:
        with _patches:
            yield
    finally:
        _outer.reset(token)


def note_conversions(converter: Converter) -> None:
    """Tell a pass what the hooks' pickles hold, once the root is written and so no hook is running."""
    if (record := converter.reductions.get(Record)) is not None:
        converter.code.extend(record.code.values())
        for kind, obj in list(record.conversions.values()):
            converter.note(kind, obj, "<a pickle made by a hook>")
