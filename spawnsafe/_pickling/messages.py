"""Pickles what goes through queues, pipes and pools. Only functions and classes are converted there.

A copied `threading.Event` would be waited on for ever, so other objects fail as they always have.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import socket
import sys
import types
from collections.abc import Callable
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from spawnsafe import _rebuild
from spawnsafe._base.inspection import is_storage
from spawnsafe._pickling import late_names
from spawnsafe._pickling.converter import Call, Converter, Reduction, labelled
from spawnsafe._pickling.destination import Destination
from spawnsafe._pickling.message_tensors import MessageTensors
from spawnsafe._pickling.pack import Payload
from spawnsafe._pickling.reducers import CODE_TYPES, find_code_conversion, inferred, modules
from spawnsafe._pickling.reducers.processes import sent_connections
from spawnsafe._pickling.tracing_pickler import TracingPickler
from spawnsafe._project.likely_code import LikelyCode
from spawnsafe._project.reachable import ReachableCode
from spawnsafe._project.receiver_imports import ReceiverImports, resolves
from spawnsafe._rebuild import MAIN_NAMES
from spawnsafe._upstream import python_internals
from spawnsafe._upstream.python_internals import Channel

_SAME_NAMES = ReceiverImports.with_all_names()


class Reader(NamedTuple):
    """What the process that loads a message can import, and whether it is a spawned pool's worker loading a task."""

    imports: ReceiverImports
    is_pool_worker: bool = False


def dumps(
    obj: Any,
    protocol: int | None,
    children: ReceiverImports | None,
    refuse: Callable[[Payload], BaseException] | None = None,
    channel: Channel | None = None,
    tensors: MessageTensors | None = None,
) -> memoryview:
    """Stand in for `ForkingPickler.dumps`.

    `children` is what this process's latest spawned children can import, if it has any.
    `refuse` makes the error for a pool's task that can't be sent.
    `channel` is where the message will be written. Without it, that is read from multiprocessing's frames.
    `tensors` takes the CPU tensors. Without it, torch moves them to shared memory.
    """
    pickler = _MessagePickler(stream := io.BytesIO(), protocol)
    pickler.children, pickler.channel, pickler.tensors = children, channel, tensors
    try:
        pickler.dump(obj)
    except Exception:
        reader = pickler.find_reader()
        # Plain pickle would have sent a name, and the reader may have it after all.
        if pickler.distrusted_a_name and not (reader.is_pool_worker and pickler.sent_missing_name):
            with contextlib.suppress(Exception):
                return _dumps_for(Reader(_SAME_NAMES), obj, protocol, _MessagePickler, tensors)
        if refuse is None or not reader.is_pool_worker or not (payload := _trace(obj, reader.imports)).culprits:
            raise
    else:
        if pickler.reader is not None and pickler.reader.is_pool_worker:
            return _with_what_the_task_lacks(stream, pickler, pickler.reader.imports)
        return stream.getbuffer()
    raise refuse(payload)


def _find_reader(children: ReceiverImports | None, channel: Channel) -> Reader:
    """Tell who will read the message that this thread is pickling, from the connection that it will go through."""
    imports = None if channel.connection is None else sent_connections.get(channel.connection)
    if imports is not None:
        return Reader(imports, channel.is_task)
    # A child gets both ends of a queue, so no spawned child has this queue. Of a pipe it gets only the far end.
    if children is None or channel.is_queue or not python_internals.has_spawned_children():
        return Reader(_SAME_NAMES)
    return Reader(children)


class _MessagePickler(ForkingPickler):
    """Does no more than stock's pickler until it meets code."""

    children: ReceiverImports | None = None
    channel: Channel | None = None
    tensors: MessageTensors | None = None
    reader: Reader | None = None
    converter: Converter | None = None
    # The script's functions and classes that went by name, and whether each came as the class of an instance.
    by_name: tuple[tuple[Any, bool], ...] = ()
    # Pickle meets an instance just before its class.
    latest_type: Any = None
    # Set when something went by value whose name the reader surely lacks.
    sent_missing_name = False

    def find_reader(self) -> Reader:
        if self.reader is None:
            self.reader = _find_reader(self.children, self.channel or python_internals.channel_being_written())
        return self.reader

    @property
    def distrusted_a_name(self) -> bool:
        return self.converter is not None and self.converter.distrusted_a_name

    def reducer_override(self, obj: Any) -> Reduction:
        if not issubclass(type(obj), CODE_TYPES):
            self.latest_type = type(obj)
            return NotImplemented if self.tensors is None else self.tensors.reduce(obj)
        if self.channel and self.channel.is_from_child and (reduction := late_names.reduce(obj)):
            return reduction
        # Every batch from a DataLoader names a few of torch's functions, so those get a short cut.
        module = getattr(obj, "__module__", "__main__")
        if module not in MAIN_NAMES and (self.children or _SAME_NAMES).can_import(obj):
            return NotImplemented
        imports = self.find_reader().imports
        if type(obj) is types.MethodType and imports.can_import(obj.__func__):
            self.by_name += ((obj.__func__, False),)
        elif module in MAIN_NAMES and resolves(obj):
            if not imports.can_import(obj):
                self.sent_missing_name |= imports.script is None or imports.is_guarded(obj)
            elif not imports.trusts_main:
                self.by_name += ((obj, obj is self.latest_type),)
                return NotImplemented
        if self.converter is None:
            self.converter = Converter(Destination.MESSAGE, imports, find_code_conversion)
        return self.converter.reduce(obj)


class _GlobalPickler(_MessagePickler):
    """Pickles a global that the task may never read, and so must not part a tensor from its NumPy array."""

    def reducer_override(self, obj: Any) -> Reduction:
        if is_storage(obj) and obj.device.type == "cpu" and obj.nbytes() and not (obj.resizable() or obj.is_shared()):
            return _rebuild.last, (obj.clone(),)
        return super().reducer_override(obj)


def _dumps_for(
    reader: Reader, obj: Any, protocol: int | None, cls: type[_MessagePickler], tensors: MessageTensors | None = None
) -> memoryview:
    pickler = cls(stream := io.BytesIO(), protocol)
    pickler.reader, pickler.tensors = reader, tensors
    pickler.dump(obj)
    return stream.getbuffer()


def _with_what_the_task_lacks(stream: io.BytesIO, pickler: _MessagePickler, imports: ReceiverImports) -> memoryview:
    """Finish a task's pickle. If torch's start could not have run it, the worker first takes the parent's state."""
    missing = _missing_globals(pickler, imports)
    is_converted = pickler.converter is not None and bool(pickler.converter.notes)
    take_state = imports.state_step(imports) if imports.state_step and (missing or is_converted) else None
    pickles = _pickle_globals([name for name in missing if name not in (imports.inherited or ())], imports)
    if take_state is None and not pickles:
        return stream.getbuffer()
    return memoryview(pickle.dumps(Call(_load_task, take_state, stream.getvalue(), pickles)))


def _load_task(state_taken: None, data: bytes, global_pickles: list[bytes]) -> Any:
    task = pickle.loads(data)
    for each in global_pickles:
        with contextlib.suppress(Exception):  # a task that reads the global will raise NameError, as under stock
            pickle.loads(each)
    return task


def for_another_pickler(task: Any, writer: Any) -> Any:
    """Return what to send for the task of a pool that has a pickler of its own. `writer` is one of its connections."""
    imports = sent_connections.get(writer)
    if imports is None or imports.state_step is None or imports.script is None or task is None:
        return task
    lacks_globals = inferred.torch_would_fail(LikelyCode([(task, False)]), imports.script)
    return Call(_rebuild.last, imports.state_step(imports), task) if lacks_globals else task


def _pickle_globals(names: list[str], imports: ReceiverImports) -> list[bytes]:
    """Return pickles that give a pool's worker some of the script's globals."""
    pickles = []
    for name in names:
        if name in (namespace := _rebuild.imported_globals("__main__")):
            converter = Converter(Destination.MESSAGE, imports, find_code_conversion)
            step = modules.provide(modules.globals_for(namespace, converter)[0], name, namespace[name], converter)
            with contextlib.suppress(Exception):  # stock would not have sent it, so it must not fail the task
                pickles.append(bytes(_dumps_for(Reader(imports), step, None, _GlobalPickler)))
    return pickles


def _missing_globals(pickler: _MessagePickler, imports: ReceiverImports) -> list[str]:
    """Return the globals that a task's named code reads, and that the worker's import did not bind."""
    key = tuple((id(thing), is_of_instance) for thing, is_of_instance in pickler.by_name)
    if key not in imports.missing_globals:
        (reachable := ReachableCode()).add_sent_code(pickler.by_name)
        names = [read.name for read in inferred.missing_globals(reachable, imports.script)] if imports.script else []
        script = imports.script if imports.state_step else None  # only then do the names choose the start
        if names and script and not inferred.torch_would_fail(LikelyCode(pickler.by_name), script):
            names = []
        imports.missing_globals[key] = names, pickler.by_name
    return imports.missing_globals[key][0]


def _trace(task: Any, imports: ReceiverImports) -> Payload:
    """Pickle a task again, to find the path of each object that can't be sent."""
    payload = Payload(Converter(Destination.MESSAGE, imports, find_code_conversion))
    payload.tracer = TracingPickler(payload.stream, payload.converter, _skip_shared)
    payload.tracer.write(tuple(labelled(*part) for part in python_internals.task_parts(task).items()))
    return payload


def _skip_shared(obj: Any) -> str | None:
    """Leave out what multiprocessing would hold for a reader that is never going to come."""
    torch = sys.modules.get("torch")
    is_on_gpu = torch is not None and issubclass(type(obj), torch.Tensor) and obj.is_cuda
    is_handle = issubclass(type(obj), connection.Connection | socket.socket)
    return "shared" if is_on_gpu or is_handle or is_storage(obj) else None
