"""Finds what forked ranks would inherit through the function and its arguments.

Fork takes everything and skips `__getstate__`, so this follows references, not what pickle visits.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import io
import logging
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import multiprocessing.sharedctypes
import multiprocessing.synchronize
import socket
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from spawnsafe._base.inspection import closure_variables, instance_dict, namespace_of, native_base
from spawnsafe._pickling import registry
from spawnsafe._pickling.object_path import ObjectPath, StepKind
from spawnsafe._pickling.reducers import files, processes, threads
from spawnsafe._project.receiver_imports import resolves
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import python_internals

# The search does not enter these. They are made to be inherited, or are found by name in any process.
_HARMLESS_TYPES = (
    types.ModuleType,
    logging.Logger,
    multiprocessing.connection.Connection,
    multiprocessing.managers.BaseProxy,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.sharedctypes.SynchronizedBase,
    multiprocessing.synchronize.SemLock,
    python_internals.ctypes_data_type(),
)
_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), types.CodeType})
# The parts of the standard library whose native objects hold a descriptor. The rest hold only memory.
_HOLD_DESCRIPTORS = frozenset({"sqlite3", "mmap", "select", "posix", "_dbm", "_gdbm", "_ssl", "_tkinter"})
_NATIVE_FLAGS = python_internals.IMMUTABLE_TYPE | python_internals.NOT_INSTANTIABLE_TYPE
_FRAME_ATTRIBUTE = {
    types.GeneratorType: "gi_frame",
    types.CoroutineType: "cr_frame",
    types.AsyncGeneratorType: "ag_frame",
}

Edge = tuple[StepKind, Any, Any]


@dataclass
class Inherited:
    # The kind of finding, and the object, for each thing that a forked child must not share.
    hazards: list[tuple[str, ObjectPath]] = field(default_factory=list)
    # Native objects that may hold a descriptor out of sight.
    opaque: list[ObjectPath] = field(default_factory=list)
    # The files on which harmless objects keep a descriptor.
    files: set[str] = field(default_factory=set)
    # The tensors that a spawned rank would have shared. It would have made its own of those that are globals.
    tensors: list[ObjectPath] = field(default_factory=list)


def search(roots: Mapping[str, Any]) -> Inherited:
    """Follow every reference from the roots, and then from the globals that their code names."""
    found = Inherited()
    rule_for: Callable[[type], Any] = functools.cache(registry.fork_rule)
    seen = {id(namespace_of(module)) for module in list(sys.modules.values())}
    passed = collections.deque(ObjectPath(None, StepKind.LABEL, name, value) for name, value in roots.items())
    named: collections.deque[ObjectPath] = collections.deque()
    kept, opaque_types = [], dict[type, bool]()
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    while passed or named:
        queue = passed or named
        location = queue.popleft()
        obj, cls = location.obj, type(location.obj)
        if id(obj) in seen or _is_harmless(obj):
            continue
        seen.add(id(obj))
        kept.append(obj)
        verdict = rule(obj) if (rule := rule_for(cls)) else None
        if verdict and verdict.safe:
            found.files.update(filter(None, [verdict.path]))
            continue
        if (kind := "inherited-handle" if verdict else _hazard(obj)) is not None:
            found.hazards.append((kind, location))
            continue
        if issubclass(cls, tensor_type):
            found.tensors += [location] if queue is passed else []
        elif opaque_types[cls] if cls in opaque_types else opaque_types.setdefault(cls, _is_opaque(obj)):
            found.opaque.append(location)
        if (scope := _scope(obj)) is not None:
            code, namespace = scope
            seen.add(id(namespace))
            used = (name for name in python_internals.global_uses(code).read if name in namespace)
            named.extend(ObjectPath(location, StepKind.LABEL, f"<global {name}>", namespace[name]) for name in used)
        inner = named if issubclass(cls, type) else queue
        inner.extend(
            ObjectPath(location, step_kind, key, child)
            for step_kind, key, child in _edges(obj)
            if type(child) not in _ATOMS
        )
    return found


def _is_harmless(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, type):
        return obj.__module__ not in MAIN_NAMES and (resolves(obj) or obj.__module__ == "builtins")
    if obj is sys.stdout or obj is sys.stderr or (issubclass(cls, io.IOBase) and files.standard_stream(obj)):
        return True
    return issubclass(cls, _HARMLESS_TYPES)


def _hazard(obj: Any) -> str | None:
    cls = type(obj)
    if issubclass(cls, io.IOBase) and not issubclass(cls, tempfile.SpooledTemporaryFile):  # asking would spill it
        with contextlib.suppress(Exception):  # closed, or held in memory
            return "inherited-file" if obj.fileno() >= 0 else None
    if issubclass(cls, socket.socket) and obj.fileno() >= 0:
        return "inherited-connection"
    if cls in (threads.LOCK, threads.RLOCK) and threads.is_held(obj):
        return "inherited-lock"
    if issubclass(cls, (threading.Thread, *processes.handle_types())) and obj is not threading.current_thread():
        return "inherited-task"
    return None


def _is_opaque(obj: Any) -> bool:
    """True for a native object that may hold a descriptor which the search can't see."""
    base = native_base(type(obj))
    package = str(base.__module__).partition(".")[0]
    if base is object and type(obj).__flags__ & _NATIVE_FLAGS:  # native, but made only by its library
        base, package = type(obj), str(type(obj).__module__).partition(".")[0]
    if package in _HOLD_DESCRIPTORS or base.__name__ == "PyCapsule":
        return True
    # A native type that names no module is listed as a builtin, so those are checked by name.
    is_interpreters = package != "builtins" or not base.__flags__ & python_internals.HEAP_TYPE
    if package in sys.stdlib_module_names and is_interpreters:
        return False
    try:
        return not (hasattr(base, "hexdigest") or obj.__reduce_ex__(5))
    except Exception:
        return True


def _scope(obj: Any) -> tuple[types.CodeType, dict[str, Any]] | None:
    """Return the code that a function or a paused frame will run, and its globals."""
    if type(obj) is types.FunctionType:
        return obj.__code__, obj.__globals__
    frame = _frame(obj)
    return None if frame is None else (frame.f_code, frame.f_globals)


def _frame(obj: Any) -> types.FrameType | None:
    if type(obj) in _FRAME_ATTRIBUTE:
        return getattr(obj, _FRAME_ATTRIBUTE[type(obj)])
    return obj if type(obj) is types.FrameType else None


def _edges(obj: Any) -> Iterator[Edge]:
    """Yield an object's references. Those with a name come first, so that a path uses the name."""
    cls = type(obj)
    if issubclass(cls, dict):
        yield from ((StepKind.ITEM, key, value) for key, value in list(dict.items(obj)))
    elif cls in (list, tuple):
        yield from ((StepKind.ITEM, index, item) for index, item in enumerate(obj))
        return
    elif cls is types.FunctionType:
        yield from ((StepKind.LABEL, label, value) for _, label, value in closure_variables(obj))
    elif (frame := _frame(obj)) is not None:
        yield from ((StepKind.LABEL, f"<local {name}>", value) for name, value in list(frame.f_locals.items()))
    elif issubclass(cls, weakref.ref):
        yield StepKind.LABEL, "()", weakref.ref.__call__(obj)
    elif issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())) and obj.dtype.hasobject:
        yield StepKind.LABEL, ".tolist()", obj.tolist()  # the collector can't see into an array
    attributes = vars(obj) if issubclass(cls, type) else instance_dict(obj)
    yield from ((StepKind.ATTRIBUTE, name, value) for name, value in list(attributes.items()) if type(name) is str)
    yield from ((StepKind.HELD, None, held) for held in gc.get_referents(obj) if held is not attributes)
