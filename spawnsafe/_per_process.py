"""`per_process`: a stand-in for an object that each process makes for itself, on first use."""

from __future__ import annotations

import collections
import copy
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

# wrapt's proxy in C holds on to its object, and this one must find a new object after a fork.
from wrapt.wrappers import ObjectProxy

from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Converter, Reduction, labelled
from spawnsafe._portable import Portable

_OWN_INSPECTORS = ("_base", "_fork", "_parent", "_pickling", "_project", "_report", "_saving", "_state")
# These modules look at every object that passes through them. That is no use of it, and must not call the factory:
# `self.session = per_process(...)` in an nn.Module would otherwise make the session in the parent.
_INSPECTING_MODULES = (
    "torch.nn.modules.module",
    "torch.nn.parameter",
    "torch.serialization",
    *(f"spawnsafe.{name}" for name in _OWN_INSPECTORS),
)
# These only pass on a question from their caller.
_RELAYING_MODULES = ("abc", "inspect", "wrapt.wrappers", __name__)


class _Instance:
    """One process's object."""

    value: Any

    def __init__(self) -> None:
        self.lock, self.is_made = threading.RLock(), False


class _Source:
    """A factory, the place where it was given to `per_process`, and what it has made."""

    def __init__(self, factory: Callable[[], Any], place: str, token: bytes | None = None) -> None:
        self.factory, self.place = factory, place
        # Names this source in every running process that it is sent to.
        self.token = token or os.urandom(16)
        # By process id. A forked child keeps its parent's entry, because finalizing that could disturb the parent.
        self.instances: dict[int, _Instance] = {}
        _sources[self.token] = self

    def get(self) -> Any:
        instance = self.instances.get(os.getpid()) or self.instances.setdefault(os.getpid(), _Instance())
        if not instance.is_made:
            with instance.lock:
                if not instance.is_made:
                    instance.value = self._make()
                    instance.is_made = True
        return instance.value

    def _make(self) -> Any:
        try:
            return self.factory()
        except Exception as error:
            note = f"Raised by the factory that was given to per_process at {self.place}."
            if sys.version_info >= (3, 11):
                error.add_note(note)
                raise
            remark = RuntimeError(note)
            remark.__cause__ = error.__cause__ or error.__context__
            raise error from remark


_sources: weakref.WeakValueDictionary[bytes, _Source] = weakref.WeakValueDictionary()
# A pool's worker gets the stand-in anew with each task, so the latest sources are kept alive in between.
_latest_received: collections.OrderedDict[bytes, _Source] = collections.OrderedDict()
_KEPT = 64


class PerProcess(ObjectProxy):  # type: ignore[misc]
    """Behaves as this process's own result of the factory."""

    def __init__(self, source: _Source) -> None:
        self._self_source = source

    def __getattr__(self, name: str) -> Any:
        if _is_inspection():
            raise AttributeError(name)
        value = self._self_source.get()
        return value if name == "__wrapped__" else getattr(value, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__wrapped__":  # an in-place operator has made a new object
            self._self_source.instances[os.getpid()].value = value
        else:
            super().__setattr__(name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return PerProcess if _is_inspection() else self._self_source.get().__class__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_source.get()(*args, **kwargs)

    def __iter__(self) -> Any:
        return iter(self._self_source.get())

    def __next__(self) -> Any:
        return next(self._self_source.get())

    def __aiter__(self) -> Any:
        return aiter(self._self_source.get())

    def __anext__(self) -> Any:
        return anext(self._self_source.get())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_unwrapped(args), **{name: _unwrapped(value) for name, value in (kwargs or {}).items()})

    def __repr__(self) -> str:
        return f"<per_process object from {self._self_source.place}>"

    def __copy__(self) -> Any:
        return restore(self._self_source.factory, self._self_source.place)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = memo[id(self)] = self.__copy__()
        duplicate._self_source.factory = copy.deepcopy(self._self_source.factory, memo)
        return duplicate

    def __reduce__(self) -> Reduction:
        return restore, (_for_plain_pickle(self._self_source.factory), self._self_source.place)

    def __reduce_ex__(self, protocol: Any) -> Reduction:
        return self.__reduce__()


def per_process(factory: Callable[[], Any]) -> Any:
    if not callable(factory):
        raise TypeError(
            f"per_process() takes a function that makes the object, not {type(factory).__name__}: "
            'per_process(lambda: sqlite3.connect("labels.db"))'
        )
    caller = sys._getframe(2)  # of `spawnsafe.per_process`
    return restore(factory, f"{caller.f_code.co_filename}:{caller.f_lineno}")


def restore(factory: Callable[[], Any], place: str) -> Any:
    """Make a stand-in. Saved files name this function, so its name, module and signature never change."""
    return PerProcess(_Source(factory, place))


def _receive(factory: Callable[[], Any], place: str, token: bytes) -> PerProcess:
    """Make a stand-in that shares its object with the earlier ones that came from the same original."""
    source = _latest_received[token] = _sources.get(token) or _Source(factory, place, token)
    _latest_received.move_to_end(token)
    if len(_latest_received) > _KEPT:
        _latest_received.popitem(last=False)
    return PerProcess(source)


def _unwrapped(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(_unwrapped, argument))
    return argument.__wrapped__ if type(argument) is PerProcess else argument


def _is_inspection() -> bool:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in _RELAYING_MODULES:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).startswith(_INSPECTING_MODULES)


def _for_plain_pickle(factory: Callable[[], Any]) -> Callable[[], Any]:
    # A method's object is usually the one being pickled, and `Portable` would bring a second copy of it.
    is_method = isinstance(factory, types.MethodType) and "<" not in factory.__qualname__
    return factory if is_method or isinstance(factory, Portable) else Portable(factory)


def _reduce_for_message(stand_in: PerProcess) -> Reduction:
    source = stand_in._self_source
    return _receive, (_for_plain_pickle(source.factory), source.place, source.token)


def _convert(stand_in: PerProcess, converter: Converter) -> Reduction:
    source = stand_in._self_source
    converter.note("per-process", stand_in)
    if converter.destination.outlives_process:
        return restore, (source.factory, source.place)
    return _receive, (labelled("<factory>", source.factory), source.place, source.token)


ForkingPickler.register(PerProcess, _reduce_for_message)
registry.register_conversion(PerProcess, _convert)
registry.register_fork_rule(_Instance, lambda instance: registry.AcrossFork(safe=True))
