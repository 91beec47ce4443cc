"""Locks and semaphores of multiprocessing's fork context, and so the values, queues and events that are made of them.

A new process opens a semaphore by its name, and these have none. So the parent's object gets a named semaphore in
place of its own. That is only right while nothing else depends on the old one.
"""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass
from typing import Any

from spawnsafe import _rebuild
from spawnsafe._pickling.converter import Converter, Reduction, Unsendable
from spawnsafe._pickling.destination import Destination
from spawnsafe._platform.shared_pages import shared_by_fork
from spawnsafe._upstream import semaphore_internals as internals

# How long another thread may stay inside a lock, in seconds, before it counts as in use.
_PATIENCE = 1.0


@dataclass
class _Nameless:
    """An attachment that gets its name when the transport pickles it for a child, so that packing changes nothing."""

    semaphore: Any
    wrappers: list[Any]
    queue: Any  # the one whose lock this is, or None
    is_for_trial: bool = False

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        time.sleep(0)  # a thread that has just got the GIL keeps it for long enough to replace the semaphore
        while self._is_in_use():
            if time.monotonic() > deadline:
                raise Unsendable("fork-context")
            time.sleep(0.001)

    def _is_in_use(self) -> bool:
        # A thread that waits for an item holds the lock for reading all that time, and then releases the new one.
        is_for_reading = self.queue is not None and self.semaphore is internals.queue_locks(self.queue)[0]
        if internals.is_locked(self.semaphore) and not is_for_reading:
            return True
        return internals.has_other_users(self.semaphore, len(self.wrappers) + self._is_feeders())

    def _is_feeders(self) -> bool:
        queue = self.queue
        return queue is not None and self.semaphore is internals.queue_locks(queue)[1] and internals.has_feeder(queue)

    def __reduce__(self) -> Reduction:
        if self.is_for_trial:
            return internals.unconnected, (type(self.semaphore), *internals.settings(self.semaphore))
        if internals.is_nameless(self.semaphore):
            self.wait_until_idle()
            if self._is_feeders():
                internals.lock_feeder_again(self.queue)
            internals.give_name(self.semaphore, self.wrappers)
        return _rebuild.last, (self.semaphore,)


def record_queue(queue: Any, converter: Converter) -> None:
    converter.once(record_queue, dict).update(dict.fromkeys(map(id, internals.queue_locks(queue)), queue))


def nameless(semaphore: Any, converter: Converter) -> Reduction:
    """Send a semaphore of the fork context. Under torch's start that is an error, as it is for torch."""
    may_rename = converter.destination is Destination.CHILD and converter.start.has_parents_state
    if not may_rename or sys.platform != "linux":
        raise Unsendable("fork-context")
    if internals.address(semaphore) in converter.once(shared_by_fork, shared_by_fork):
        raise Unsendable("fork-context")
    wrappers = converter.once(internals.wrappers_by_lock, internals.wrappers_by_lock).get(id(semaphore), [])
    attachment = _Nameless(semaphore, wrappers, converter.once(record_queue, dict).get(id(semaphore)))
    attachment.wait_until_idle()
    return converter.attach(id(semaphore), attachment)


def leave_unchanged(attachments: list[Any]) -> None:
    """Give a trial load semaphores of its own, so that the parent's stay as they are."""
    for attachment in attachments:
        if type(attachment) is _Nameless:
            attachment.is_for_trial = True
