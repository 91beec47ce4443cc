"""The multiprocessing context that `get_context` returns. It patches nothing: its own classes do the work."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from multiprocessing import context
from typing import Any

from spawnsafe._parent import queues, workers
from spawnsafe._upstream import mp_internals


class SpawnProcess(context.SpawnProcess):
    """Has the name of multiprocessing's class, since that is also the default name of its processes."""

    _spawnsafe_options: tuple[Any, Any] = (True, None)  # warm and inherit

    @staticmethod
    def _Popen(process_obj: Any) -> Any:
        tasks = mp_internals.executor_queue(process_obj)
        if tasks is not None:
            queues.convert_executor_queue(tasks)
            mp_internals.start_all_executor_workers()  # or each would have the state of another moment
        options = workers.worker_options(*process_obj._spawnsafe_options)
        options = dataclasses.replace(options, replaces_fork=True)
        is_worker = process_obj.daemon or tasks is not None
        return workers.start_worker(process_obj, mp_internals.stock_popen("spawn"), "spawn", options, is_worker)


class Context(context.SpawnContext):
    def __init__(self, warm: Any, inherit: Any, is_copy: bool = False) -> None:
        inherit = tuple(inherit) if isinstance(inherit, Iterator) else inherit  # it is read again at each start
        is_default = (warm, inherit) == SpawnProcess._spawnsafe_options
        namespace = {"_spawnsafe_options": (warm, inherit)}
        self.Process = SpawnProcess if is_default else type("SpawnProcess", (SpawnProcess,), namespace)  # type: ignore[misc]
        if not is_copy:  # each worker may get a copy among the globals
            workers.start_early(workers.worker_options(warm, inherit))

    def __reduce__(self) -> tuple[Any, ...]:
        return Context, (*self.Process._spawnsafe_options, True)  # type: ignore[attr-defined]

    def Queue(self, maxsize: int = 0) -> Any:
        return queues.converting(queues.Queue(maxsize, ctx=self))

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        return queues.converting(queues.JoinableQueue(maxsize, ctx=self))

    def SimpleQueue(self) -> Any:
        return queues.simple_queue(self)
