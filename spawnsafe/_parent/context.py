"""The multiprocessing context that `get_context` returns. It patches nothing: its own classes do the work."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import weakref
from multiprocessing import context, queues
from typing import Any

from spawnsafe._parent import multiprocessing_patches, script_trial, workers
from spawnsafe._pickling.receiver_imports import ReceiverImports
from spawnsafe._pickling.reducers.processes import sent_connections
from spawnsafe._upstream import mp_internals
from spawnsafe._upstream.python_internals import Channel


class SpawnProcess(context.SpawnProcess):
    """Has the name of multiprocessing's class, since that is also the default name of its processes."""

    _spawnsafe_options: tuple[Any, Any] = (True, True)  # warm and inherit

    @staticmethod
    def _Popen(process_obj: Any) -> Any:
        tasks = mp_internals.executor_queue(process_obj)
        if tasks is not None and not isinstance(tasks, _Converting):  # an executor makes this queue by itself
            tasks.__class__, tasks._converts = ExecutorQueue, True
        options = workers.read_options(*process_obj._spawnsafe_options)
        # An import that turns out to be unguarded has run part of the program again, and may have overwritten files.
        options = dataclasses.replace(options, imports_in_any_doubt=False)
        is_worker = process_obj.daemon or tasks is not None
        return workers.start_worker(process_obj, mp_internals.stock_popen("spawn"), "spawn", options, is_worker)


class Context(context.SpawnContext):
    def __init__(self, warm: Any, inherit: Any) -> None:
        is_default = (warm, inherit) == SpawnProcess._spawnsafe_options
        namespace = {"_spawnsafe_options": (warm, inherit)}
        self.Process = SpawnProcess if is_default else type("SpawnProcess", (SpawnProcess,), namespace)  # type: ignore[misc]

    def Queue(self, maxsize: int = 0) -> Any:
        return _converting(Queue(maxsize, ctx=self))

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        return _converting(JoinableQueue(maxsize, ctx=self))

    def SimpleQueue(self) -> Any:
        queue = SimpleQueue(ctx=self)
        writer = mp_internals.queue_writer(queue)
        writer.send = functools.partial(_send_task, weakref.ref(writer))  # a Pool's tasks bypass `put`
        return _converting(queue)


class _Message:
    """Pickles an object with the conversions when multiprocessing pickles this one, and loads as that object."""

    def __init__(self, obj: Any, writer: Any, is_task: bool = False) -> None:
        self.obj, self._channel = obj, Channel(writer, True, is_task)
        if writer not in sent_connections:  # the reader has yet to be started
            sent_connections[writer] = ReceiverImports(script_trial.script_to_import(in_any_doubt=False))

    def __reduce__(self) -> Any:
        return pickle.loads, (bytes(multiprocessing_patches.dumps(self.obj, None, self._channel)),)


class _Converting:
    """A queue whose messages get the conversions. In a child, every queue's messages do."""

    _converts = _has_tasks = False

    def put(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        if self._converts:
            obj = _Message(obj, mp_internals.queue_writer(self), self._has_tasks)
        super().put(obj, *args, **kwargs)  # type: ignore[misc]


class Queue(_Converting, queues.Queue):  # type: ignore[type-arg]
    pass


class JoinableQueue(_Converting, queues.JoinableQueue):  # type: ignore[type-arg]
    pass


class SimpleQueue(_Converting, queues.SimpleQueue):  # type: ignore[type-arg]
    pass


def _converting(queue: _Converting) -> _Converting:
    queue._converts = True  # a queue pickles only its pipe and locks
    return queue


def _send_task(writer: Any, task: Any) -> None:
    type(writer()).send(writer(), _Message(task, writer(), is_task=True))


class ExecutorQueue(_Converting, mp_internals.executor_queue_type()):  # type: ignore[misc]
    _has_tasks = True

    def _on_queue_feeder_error(self, error: BaseException, message: _Message) -> None:
        super()._on_queue_feeder_error(error, message.obj)
