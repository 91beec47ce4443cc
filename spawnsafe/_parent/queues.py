"""The queues of `get_context()`, whose messages get the conversions."""

from __future__ import annotations

import functools
import pickle
import weakref
from multiprocessing import queues
from typing import Any

from spawnsafe._parent import multiprocessing_patches, script_trial
from spawnsafe._pickling.reducers.processes import sent_connections
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._upstream import mp_internals
from spawnsafe._upstream.python_internals import Channel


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


def converting(queue: _Converting) -> _Converting:
    queue._converts = True  # a queue pickles only its pipe and locks
    return queue


def simple_queue(context: Any) -> _Converting:
    queue = SimpleQueue(ctx=context)
    writer = mp_internals.queue_writer(queue)
    writer.send = functools.partial(_send_task, weakref.ref(writer))  # a Pool's tasks bypass `put`
    return converting(queue)


def convert_executor_queue(tasks: Any) -> None:
    """Give the conversions to an executor's queue of tasks, which it makes without asking the context."""
    tasks.__class__, tasks._converts = ExecutorQueue, True


def _send_task(writer: Any, task: Any) -> None:
    type(writer()).send(writer(), _Message(task, writer(), is_task=True))


class ExecutorQueue(_Converting, mp_internals.executor_queue_type()):  # type: ignore[misc]
    _has_tasks = True

    def _on_queue_feeder_error(self, error: BaseException, message: _Message) -> None:
        super()._on_queue_feeder_error(error, message.obj)
