"""Patches plain process starts, queues, pipes and pools. Every rank does this, and so does the opt-in.

Few processes use the patches, so what they call is imported on first use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from multiprocessing import pool, queues, reduction
from typing import TYPE_CHECKING, Any

from spawnsafe._upstream import mp_internals

if TYPE_CHECKING:
    from spawnsafe._ipc.process_stub import Popen
    from spawnsafe._pickling.message_tensors import MessageTensors
    from spawnsafe._pickling.pack import Payload
    from spawnsafe._project.receiver_imports import ReceiverImports
    from spawnsafe._upstream.python_internals import Channel

_STOCK_TASK_LOOP = getattr(pool.Pool, mp_internals.TASK_LOOP)
_originals: dict[tuple[type, str], Any] = {}
# What this process's spawned children can find by name, once it has any.
children: ReceiverImports | None = None
# What a child runs to be set up as this process is, if that takes more than these patches. The opt-in sets it.
inherited_setup: Callable[[], None] | None = None


def install(start: Callable[[Any, Popen, str], Any]) -> bool:
    """Make the patches, or return False if they are in place. `start(process, popen, method)` starts each child."""
    if _originals:
        return False
    for method, cls in mp_internals.pickling_process_types().items():
        hook = functools.partial(_start, start, mp_internals.stock_popen(method), method)
        _replace(cls, mp_internals.POPEN_HOOK, staticmethod(hook))
    _replace(reduction.ForkingPickler, "dumps", classmethod(_dumps))
    _replace(pool.Pool, mp_internals.TASK_LOOP, staticmethod(_send_tasks))
    return True


def uninstall() -> None:
    while _originals:
        (owner, name), original = _originals.popitem()
        setattr(owner, name, original)


def _replace(owner: type, name: str, value: Any) -> None:
    _originals[owner, name] = vars(owner)[name]
    setattr(owner, name, value)


def _start(start: Callable[..., Any], popen: Popen, method: str, process: Any) -> Any:
    if isinstance(process, mp_internals.ProcessStub):  # we have packed this one already
        return popen(process)
    return start(process, popen, method)


def _dumps(cls: type, obj: Any, protocol: int | None = None) -> memoryview:
    if cls is not reduction.ForkingPickler:  # a subclass has its own reducers
        return _originals[reduction.ForkingPickler, "dumps"].__func__(cls, obj, protocol)
    return dumps(obj, protocol)


def _send_tasks(tasks: Any, put: Callable[[Any], None], results: Any, *rest: Any) -> None:
    """Run a Pool's loop that sends the tasks. A subclass with queues of its own may never reach `ForkingPickler`."""

    def put_with_state(task: Any) -> None:
        from spawnsafe._pickling import messages

        put(messages.for_another_pickler(task, mp_internals.queue_writer(results)))

    is_foreign = hasattr(results, "_writer") and not isinstance(results, queues.SimpleQueue)
    _STOCK_TASK_LOOP(tasks, put_with_state if is_foreign else put, results, *rest)


def dumps(
    obj: Any, protocol: int | None, channel: Channel | None = None, tensors: MessageTensors | None = None
) -> memoryview:
    """Pickle a message for a queue, a pipe or a pool."""
    from spawnsafe._pickling import messages

    return messages.dumps(obj, protocol, children, _refusal, channel, tensors)


def _refusal(payload: Payload) -> BaseException:
    from spawnsafe._report import findings

    return findings.refusal(payload)
