"""Thread primitives. Events, conditions, semaphores and queues are made of locks, and follow from them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import queue
import threading
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import pickles_itself
from spawnsafe._pickling.converter import Call, Conversion, Converter, Reduction, Unsendable, then
from spawnsafe._upstream import python_internals

LOCK, RLOCK = type(threading.Lock()), type(threading.RLock())


def is_held(lock: Any) -> bool:
    if type(lock) is LOCK:
        return lock.locked()
    if python_internals.owns_rlock(lock) or not lock.acquire(blocking=False):
        return True
    lock.release()
    return False


def _lock(lock: Any, converter: Converter) -> Reduction:
    if is_held(lock):
        raise Unsendable("held-lock")
    converter.note("idle-primitive", lock)
    return _rebuild.lock if type(lock) is LOCK else _rebuild.rlock, ()


def _simple_queue(simple_queue: queue.SimpleQueue[Any], converter: Converter) -> Reduction:
    converter.note("idle-primitive", simple_queue)
    return then(queue.SimpleQueue, (), _rebuild.put_all, python_internals.queued_items(simple_queue))


def _local(local: threading.local, converter: Converter) -> Reduction:
    """Send the launching thread's values, for the thread that loads."""
    converter.note("thread-local", local)
    steps = [Call(setattr, local, name, value, label=f".{name}") for name, value in vars(local).items()]
    arguments = (type(local), *python_internals.local_arguments(local))
    return then(_rebuild.thread_local, arguments, _rebuild.ignore, converter.add_optional(steps))


def _context_variable(variable: contextvars.ContextVar[Any], converter: Converter) -> Reduction:
    """Send the variable that a child's import makes or else a new one, with the value that it has here."""
    if not converter.destination.is_child:
        return NotImplemented
    converter.note("thread-local", variable)
    steps = [Call(variable.set, variable.get(), label=".get()")] if variable in contextvars.copy_context() else []
    if (name := converter.receiver.global_name(variable)) is not None:
        return then(_rebuild.imported_global, name, _rebuild.ignore, converter.add_optional(steps))
    options = {}
    with contextlib.suppress(LookupError):
        options["default"] = contextvars.Context().run(variable.get)
    return then(new_variable, (variable.name, options), _rebuild.ignore, converter.add_optional(steps))


def new_variable(name: str, options: dict[str, Any]) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, **options)


def _thread(thread: threading.Thread, converter: Converter) -> Reduction:
    raise Unsendable("thread")


def _future(future: concurrent.futures.Future[Any], converter: Converter) -> Reduction:
    if not future.done():
        raise Unsendable("pending-future")
    return NotImplemented


BY_TYPE: dict[type, Conversion] = {
    LOCK: _lock,
    RLOCK: _lock,
    queue.SimpleQueue: _simple_queue,
    contextvars.ContextVar: _context_variable,
}
_BY_BASE: dict[type, Conversion] = {
    threading.local: _local,
    threading.Thread: _thread,
    concurrent.futures.Future: _future,
}


def for_class(cls: type) -> Conversion | None:
    bases = (base for base in _BY_BASE if issubclass(cls, base) and not pickles_itself(cls, base))
    return _BY_BASE.get(next(bases, object))
