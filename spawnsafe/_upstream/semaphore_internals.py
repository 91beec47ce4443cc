"""Private names behind multiprocessing's locks and semaphores, each of which wraps one semaphore of the system."""

from __future__ import annotations

import collections
import gc
import multiprocessing
import sys
import weakref
from collections.abc import Sequence
from multiprocessing import resource_tracker, sharedctypes, synchronize, util
from typing import Any

from spawnsafe._upstream.python_internals import gc_unfrozen

# A native semaphore is held by its wrapper, by the wrapper's two bound methods, and by the call that counts these.
_REFERENCES_WHEN_IDLE = 4
# What removes each name that `give_name` made, and the object that has it.
_names: dict[util.Finalize[Any], weakref.ref[Any]] = {}


def is_nameless(semaphore: Any) -> bool:
    """Return whether the fork context made it. That removes the name by which another process could open it."""
    return sys.platform != "win32" and semaphore._semlock.name is None


def address(semaphore: Any) -> int:
    return semaphore._semlock.handle


def is_locked(semaphore: Any) -> bool:
    return semaphore._semlock._is_zero() and isinstance(semaphore, synchronize.Lock | synchronize.RLock)


def queue_locks(queue: Any) -> tuple[Any, Any]:
    """Return a queue's locks for reading and for writing."""
    return queue._rlock, queue._wlock


def has_feeder(queue: Any) -> bool:
    """Return whether a thread writes the queue's items. It keeps the bound methods of the lock for writing."""
    return getattr(queue, "_thread", None) is not None and queue._thread.is_alive()


def lock_feeder_again(queue: Any) -> None:
    """Have a queue's thread take the present lock for writing, and not only the one that it started with."""
    send, lock = queue._writer._send_bytes, queue._wlock

    def send_locked(data: Any) -> None:
        with lock:
            send(data)

    queue._writer._send_bytes = send_locked


def wrappers_by_lock() -> dict[int, list[Any]]:
    """Return every Condition, Value and Array by the id of its lock, whose bound methods it has copied."""
    kinds, found = (synchronize.Condition, sharedctypes.SynchronizedBase), collections.defaultdict(list)
    with gc_unfrozen():
        objects = gc.get_objects()
    classes = {cls for cls in set(map(type, objects)) if issubclass(cls, kinds)}
    for obj in objects:
        if type(obj) in classes and "_lock" in vars(obj):
            found[id(obj._lock)].append(obj)
    return found


def has_other_users(semaphore: Any, known: int) -> bool:
    """Return whether a thread waits on it, or its bound methods are kept in more than `known` other places."""
    methods = max(sys.getrefcount(semaphore.acquire), sys.getrefcount(semaphore.release))
    return methods > 2 + known or sys.getrefcount(semaphore._semlock) > _REFERENCES_WHEN_IDLE


def settings(semaphore: Any) -> tuple[int, int, int]:
    """Return its kind, value and greatest value."""
    native = semaphore._semlock
    return native.kind, native._get_value(), native.maxvalue


def unconnected(cls: Any, kind: int, value: int, greatest: int) -> Any:
    semaphore = cls.__new__(cls)
    synchronize.SemLock.__init__(semaphore, kind, value, greatest, ctx=multiprocessing.get_context("fork"))
    return semaphore


def give_name(semaphore: Any, wrappers: Sequence[Any]) -> None:
    """Put a named semaphore of the same value in the place of a nameless one. The GIL is held until it is there."""
    name = semaphore._make_name()
    named = semaphore._semlock = type(semaphore._semlock)(*settings(semaphore), name, False)
    semaphore._is_fork_ctx = False
    for holder in (semaphore, *wrappers):
        holder.acquire, holder.release = named.acquire, named.release
    resource_tracker.register(name, "semaphore")
    _remove_unused_names()
    # The name outlasts the object, since a child may still be starting. At exit it goes after the children are joined.
    _names[util.Finalize(None, semaphore._cleanup, (name,), exitpriority=-1)] = weakref.ref(semaphore)


def _remove_unused_names() -> None:
    for remove, semaphore in list(_names.items()):
        if semaphore() is None and not multiprocessing.active_children():
            _names.pop(remove, None)
            remove()  # a second call does nothing
