"""Handles on processes, their environment, and what multiprocessing shares between them."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import weakref
from multiprocessing import connection, queues, synchronize
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._base.inspection import has_user_hooks, pickles_itself
from spawnsafe._pickling.converter import Conversion, Converter, Reduction, Unsendable
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.reducers import semaphores
from spawnsafe._platform import system
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._upstream import mp_internals, python_internals, semaphore_internals

# The ends of pipes, and so of queues, that were sent to a spawned child, with what that child can import.
sent_connections: weakref.WeakKeyDictionary[Any, ReceiverImports] = weakref.WeakKeyDictionary()
# On Windows, a pipe's end is of a class of its own.
_CONNECTIONS = (connection.Connection, getattr(connection, "PipeConnection", connection.Connection))


def handle_types() -> tuple[type, ...]:
    """Return the types that stand for a running child. A `Process` that has not been started holds none of them."""
    modules = (sys.modules.get(f"multiprocessing.popen_{method}") for method in ("fork", "spawn_win32"))
    return subprocess.Popen, *(module.Popen for module in modules if module)


def _handle(handle: Any, converter: Converter) -> Reduction:
    raise Unsendable("process")


def _for_each_child(obj: Any, converter: Converter) -> Reduction:
    """Attach what the system can hand to only one child, so that the transport reduces it again for each."""
    if converter.destination is Destination.CHILD and issubclass(type(obj), system.PICKLED_PER_CHILD):
        return converter.attach(id(obj), obj)
    return NotImplemented


def _semaphore(semaphore: Any, converter: Converter) -> Reduction:
    # A lock from the fork context refuses to be pickled, but a forked child has it already.
    if converter.destination is Destination.FORKED_CHILD:
        return converter.attach(id(semaphore), semaphore)
    if mp_internals.is_spawning() and semaphore_internals.is_nameless(semaphore):
        return semaphores.nameless(semaphore, converter)
    return _for_each_child(semaphore, converter)


def _queue(queue: Any, converter: Converter) -> Reduction:
    semaphores.record_queue(queue, converter)
    return converter.ask(queue) if has_user_hooks(type(queue)) else NotImplemented


def _socket(end: Any, converter: Converter) -> Reduction:
    # A spare copy of one end would keep the other from ever seeing the end of the data.
    if converter.speculating:
        raise Unsendable("live-only")
    # Without a reducer, as for a TLS socket, the transport would fail later and could not say where the object is.
    return _for_each_child(end, converter) if type(end) in converter.dispatch_table else NotImplemented


def _connection(end: Any, converter: Converter) -> Reduction:
    if converter.destination.outlives_process:  # it would quietly go as the number of a descriptor
        raise Unsendable("live-only")
    reduction = _socket(end, converter)
    if converter.destination in (Destination.CHILD, Destination.NESTED):
        converter.receiver.reads_beside(sent_connections.get(end))
        sent_connections[end] = converter.receiver
    return reduction


def _manager_proxy(proxy: Any, converter: Converter) -> Reduction:
    # A proxy holds the address of a server. `portable` is mostly used between live processes, where that is enough.
    if converter.destination is Destination.FILE:
        raise Unsendable("live-only")
    return NotImplemented


def _environment(environment: Any, converter: Converter) -> Reduction:
    """Give a child its own `os.environ`, which starts out the same. A copy would be cut off from it."""
    if environment is not os.environ or not converter.destination.is_child:
        return NotImplemented
    converter.note("environment", environment)
    return _rebuild.imported_global, ("os", "environ")


def _ctypes_data(data: Any, converter: Converter) -> Reduction:
    """Copy a private value. Once a shared one has been made, multiprocessing takes all of that type to be shared."""
    return NotImplemented if mp_internals.is_shared_ctype(data) else data.__reduce__()


BY_TYPE: dict[type, Conversion] = {type(os.environ): _environment}


def for_class(cls: type) -> Conversion | None:
    managers = sys.modules.get("multiprocessing.managers")
    if issubclass(cls, handle_types()) and not pickles_itself(cls):
        return _handle
    if issubclass(cls, synchronize.SemLock):
        return _semaphore
    if issubclass(cls, queues.Queue | queues.SimpleQueue):
        return _queue
    if issubclass(cls, _CONNECTIONS):
        return _connection
    if issubclass(cls, python_internals.ctypes_data_type()) and cls in mp_internals.forking_reducers():
        return _ctypes_data
    if issubclass(cls, socket.socket):
        return _socket
    if issubclass(cls, system.PICKLED_PER_CHILD):
        return _for_each_child
    return _manager_proxy if managers and issubclass(cls, managers.BaseProxy) else None
