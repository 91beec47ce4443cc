"""The queues of `get_context()`, whose messages get the conversions and whose tensors go by `_ipc/transport.py`."""

from __future__ import annotations

import functools
import multiprocessing
import os
import pickle
import sys
import weakref
from multiprocessing import queues, util
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._ipc import transport
from spawnsafe._ipc.transport import Packed, PipeEnd
from spawnsafe._parent import multiprocessing_patches
from spawnsafe._pickling.converter import Reduction
from spawnsafe._pickling.message_tensors import MessageTensors
from spawnsafe._pickling.reducers.processes import sent_connections
from spawnsafe._platform import anonymous_memory
from spawnsafe._project import main_script
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import placeholder
from spawnsafe._upstream import mp_internals, python_internals, torch_internals
from spawnsafe._upstream.python_internals import Channel


class _Message:
    """Packs an object when multiprocessing pickles this one, and loads as that object."""

    def __init__(self, obj: Any, writer: Any, is_task: bool = False, queue: _Converting | None = None) -> None:
        self._is_from_child = queue is not None and queue._maker not in (None, os.getpid())
        self.obj, self._channel = obj, Channel(writer, True, is_task, self._is_from_child)
        self._end = writer if self._is_from_child and isinstance(writer, PipeEnd) else None
        self._has_thread = isinstance(queue, queues.Queue)
        self.packed: Packed | None = None
        if not self._is_from_child and writer not in sent_connections:  # the reader has yet to be started
            sent_connections[writer] = ReceiverImports(main_script.surely_guarded())

    def pack(self, is_batch: bool = False) -> Packed:
        body, tensors = self._pickle()
        # Other data stays in a SimpleQueue's pipe, since nothing else would hold back a fast writer.
        if tensors.count or (self._end and self._has_thread and len(body) > transport.LONGEST_WRITE):
            return transport.Contents(body, tensors, not self._is_from_child, self._end is not None).pack(is_batch)
        return Packed(bytes(body))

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
            packed = self.packed or self.pack()
        except (MemoryError, anonymous_memory.Exhausted) as error:
            if not (self._has_thread and self._is_from_child):
                raise
            return _raise, (error,)  # the queue's thread would only print it, and the reader would wait for ever
        if self._end is None:
            return pickle.loads, (packed.data,)
        self._end.stage(packed)
        return tuple, ()


def _raise(error: BaseException) -> None:
    raise error


def _is_index(obj: Any) -> bool:
    """True for what a DataLoader usually sends to a worker: a batch's number, and those of its samples."""
    if type(obj) is not tuple or len(obj) != 2 or type(obj[0]) is not int:
        return False
    return type(obj[1]) is int or (type(obj[1]) is list and set(map(type, obj[1])) <= {int, type(None)})


class _Converting:
    """What the three kinds of queue have in common."""

    _has_tasks = False
    _maker: int | None = None  # the id of the process that made the queue

    def __getstate__(self) -> Any:
        return super().__getstate__(), self._maker, getattr(mp_internals.queue_writer(self), "descriptors", None)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[0])  # type: ignore[misc]
        self._connect(*state[1:])
        if "torch" in sys.modules:
            transport.collate_into_buffers(os.getpid())

    def _connect(self, maker: int | None, descriptors: anonymous_memory.DescriptorPipe | None) -> None:
        self._maker = maker
        if descriptors is not None:
            for end in mp_internals.queue_ends(self):
                PipeEnd.adopt(end, descriptors)
            python_internals.rebind_queue_ends(self)

    def put(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        if placeholder.was_used():
            obj = self._as_failure(obj)
        message = _Message(obj, mp_internals.queue_writer(self), self._has_tasks, self)
        if self._takes_batches():
            try:
                message.packed = message.pack(is_batch=True)
            except Exception:  # the queue's thread would only print it, and the loader would wait for ever
                message.obj = obj[0], torch_internals.worker_error()
        elif _is_index(obj):
            message.packed = Packed(pickle.dumps(obj))
        if message.packed is None or not self._write_now(message.packed):
            super().put(message, *args, **kwargs)  # type: ignore[misc]

    def _as_failure(self, result: Any) -> Any:
        """Return what to send in place of a batch or a task's result that may be wrong. For another message, raise."""
        is_pools = self._is_argument() and mp_internals.is_pool_worker(multiprocessing.current_process())
        try:
            placeholder.raise_if_used(is_reported=is_pools or self._takes_batches())
        except placeholder.PlaceholderUsed as error:
            if self._takes_batches():
                return result[0], torch_internals.worker_error(result[1])
            if is_pools and type(result) is not int:  # an executor's worker that ends sends its id
                return mp_internals.failed_task(result, error)
            if not is_pools:
                raise
        return result

    def _write_now(self, packed: Packed) -> bool:
        """Write without waking the queue's thread, which takes longer than a small batch, unless that would block."""
        end = mp_internals.queue_writer(self)
        if not isinstance(end, PipeEnd) or type(self) is not Queue or len(packed.data) > transport.LONGEST_WRITE:
            return False
        return python_internals.put_directly(self, end.has_room, functools.partial(end.write, packed))

    def _takes_batches(self) -> bool:
        """True for a DataLoader's queue of results, in one of its workers."""
        data = sys.modules.get("torch.utils.data")
        return data is not None and data.get_worker_info() is not None and self._is_argument()

    def _is_argument(self) -> bool:
        return any(arg is self for arg in mp_internals.process_call(multiprocessing.current_process())[1])


class Queue(_Converting, queues.Queue):  # type: ignore[type-arg]
    pass


class JoinableQueue(_Converting, queues.JoinableQueue):  # type: ignore[type-arg]
    pass


class SimpleQueue(_Converting, queues.SimpleQueue):  # type: ignore[type-arg]
    pass


def converting(queue: _Converting) -> _Converting:
    # In a cycle, the collector would close the ends before a loader's `__del__` writes to them. Under multiprocessing
    # the queue's thread holds them, but here that may never be needed.
    util.Finalize(queue, _rebuild.ignore, mp_internals.queue_ends(queue))
    queue._connect(os.getpid(), anonymous_memory.DescriptorPipe() if anonymous_memory.is_available() else None)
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
