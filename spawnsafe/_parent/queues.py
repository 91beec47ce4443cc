"""The queues of `get_context()`, whose messages get the conversions and whose tensors go by `_ipc/transport.py`."""

from __future__ import annotations

import functools
import multiprocessing
import os
import pickle
import sys
import weakref
from multiprocessing import connection, queues
from typing import Any

from spawnsafe._ipc import transport
from spawnsafe._parent import multiprocessing_patches
from spawnsafe._pickling.converter import Reduction
from spawnsafe._pickling.message_tensors import MessageTensors
from spawnsafe._pickling.reducers.processes import sent_connections
from spawnsafe._platform import anonymous_memory, system
from spawnsafe._project import main_script
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._upstream import mp_internals, python_internals, torch_internals
from spawnsafe._upstream.python_internals import Channel


class _Message:
    """Packs an object when multiprocessing pickles this one, and loads as that object."""

    def __init__(self, obj: Any, writer: Any, is_task: bool = False, queue: _Converting | None = None) -> None:
        self._is_from_child = queue is not None and queue._maker not in (None, os.getpid())
        self.obj, self._channel = obj, Channel(writer, True, is_task, self._is_from_child)
        self._link = queue._link if queue is not None and self._is_from_child else None
        # A SimpleQueue has no other way to hold back a writer than its full pipe.
        self._is_buffered = isinstance(queue, queues.Queue)
        self._packed: tuple[Reduction, Any] | None = None
        if not self._is_from_child and writer not in sent_connections:  # the reader has yet to be started
            sent_connections[writer] = ReceiverImports(main_script.surely_guarded())

    def pack(self, is_batch: bool = False) -> _Message:
        body, tensors = self._pickle()
        if not tensors.count and (
            self._link is None or not self._is_buffered or len(body) <= transport.LONGEST_IN_PIPE
        ):
            self._packed = (pickle.loads, (bytes(body),)), None
            return self
        packed = transport.Packed(body, tensors, not self._is_from_child, self._link is not None)
        if self._link is None or packed.fits_pipe():
            self._packed = packed.for_pipe(), None
        else:
            self._packed = (tuple, ()), (packed.lent, packed.for_link(is_batch))
        return self

    def _pickle(self) -> tuple[memoryview, MessageTensors]:
        dumps = functools.partial(multiprocessing_patches.dumps, self.obj, None, self._channel)
        try:
            return dumps(tensors := MessageTensors()), tensors
        except Exception:
            if not tensors.met_attributes:
                raise
        return dumps(tensors := MessageTensors(with_attributes=False)), tensors

    def __reduce__(self) -> Reduction:
        try:
            reduction, lent = self._packed or self.pack()._packed  # type: ignore[misc]
        except (MemoryError, anonymous_memory.Exhausted) as error:
            if not (self._is_buffered and self._is_from_child):
                raise
            return _raise, (error,)  # the queue's thread would only print it, and the reader would wait for ever
        if lent and self._link:
            self._link.stage(*lent)
        return reduction


def _raise(error: BaseException) -> None:
    raise error


class _Converting:
    """What the three kinds of queue have in common."""

    _has_tasks = False
    _maker: int | None = None  # the id of the process that made the queue
    _link: transport.Link | None = None
    _side_ends: tuple[Any, ...] = ()

    def __getstate__(self) -> Any:
        ends = [system.InheritedFile(end.fileno()) for end in self._side_ends]
        return super().__getstate__(), self._maker, ends  # type: ignore[misc]

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])  # type: ignore[misc]
        self._connect(state[1], tuple(connection.Connection(end.fd) for end in state[2]))
        if "torch" in sys.modules:
            transport.collate_into_buffers(os.getpid())

    def _connect(self, maker: int | None, side_ends: tuple[Any, ...]) -> None:
        self._maker, self._side_ends = maker, side_ends
        if side_ends:
            self._link = transport.Link(*mp_internals.queue_ends(self), side_ends)
            python_internals.rebind_queue_ends(self)

    def put(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        message = functools.partial(
            _Message, writer=mp_internals.queue_writer(self), is_task=self._has_tasks, queue=self
        )
        if not self._takes_batches():
            return super().put(message(obj), *args, **kwargs)  # type: ignore[misc]
        # The queue's thread would only print an error, and the loader would wait for ever.
        try:
            packed = message(obj).pack(is_batch=True)
        except Exception:
            packed = message((obj[0], torch_internals.worker_error())).pack()
        return super().put(packed, *args, **kwargs)  # type: ignore[misc]

    def _takes_batches(self) -> bool:
        """True for a DataLoader's queue of results, in one of its workers."""
        data = sys.modules.get("torch.utils.data")
        if data is None or data.get_worker_info() is None:
            return False
        return any(arg is self for arg in mp_internals.process_call(multiprocessing.current_process())[1])


class Queue(_Converting, queues.Queue):  # type: ignore[type-arg]
    pass


class JoinableQueue(_Converting, queues.JoinableQueue):  # type: ignore[type-arg]
    pass


class SimpleQueue(_Converting, queues.SimpleQueue):  # type: ignore[type-arg]
    pass


def converting(queue: _Converting) -> _Converting:
    queue._connect(os.getpid(), anonymous_memory.socket_pair() if anonymous_memory.is_available() else ())
    return queue


def simple_queue(context: Any) -> _Converting:
    queue = SimpleQueue(ctx=context)
    writer = mp_internals.queue_writer(queue)
    writer.send = functools.partial(_send_task, weakref.ref(writer))  # a Pool's tasks bypass `put`
    return converting(queue)


def convert_executor_queue(tasks: Any) -> None:
    """Give the conversions to an executor's queue of tasks, which it makes without asking the context."""
    tasks.__class__ = ExecutorQueue


def _send_task(writer: Any, task: Any) -> None:
    type(writer()).send(writer(), _Message(task, writer(), is_task=True))


class ExecutorQueue(_Converting, mp_internals.executor_queue_type()):  # type: ignore[misc]
    _has_tasks = True

    def _on_queue_feeder_error(self, error: BaseException, message: _Message) -> None:
        super()._on_queue_feeder_error(error, message.obj)
