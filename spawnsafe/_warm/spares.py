"""The source of idle children where fork is not safe: fresh interpreters, started while the last ones still work."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from spawnsafe._ipc.process_stub import spawn_child
from spawnsafe._pickling.converter import Call
from spawnsafe._upstream import mp_internals
from spawnsafe._warm import idle
from spawnsafe._warm.idle import IdleChild
from spawnsafe._warm.importer import Importer
from spawnsafe._warm.inputs import ImportRecord, StartConditions
from spawnsafe._warm.source import Request

# The children that have just been handed out get this many seconds to load before new spares compete for the cores.
_HEAD_START = 1.0


@dataclass
class _Spare:
    child: IdleChild
    conditions: StartConditions
    modules: list[str]
    record: ImportRecord | None = None

    def is_usable(self, request: Request) -> bool:
        """Wait for the imports to finish, and say whether they went as they would now."""
        try:
            self.record = self.record or self.child.link.recv()
        except (EOFError, OSError):
            return False
        if not all(map(request.allows, self.modules)):
            return False
        request.check(self.record)
        return self.child.popen.poll() is None and self.conditions.still_hold(self.record, self.modules)


class Spares:
    def __init__(self) -> None:
        self._spares: list[_Spare] = []
        self._most_requested = 0
        self._memory_each = 0
        self._lock = threading.Lock()
        self._refill_timer: threading.Timer | None = None

    def request(self, request: Request) -> Callable[[], list[IdleChild]]:
        with self._lock:
            self._cancel_refill()
            # A pool asks for one child at a time, so waiting for each would make them import one after another.
            taken = (
                self._take(request) if request.count > 1 or (self._spares and self._spares[0].child.link.poll()) else []
            )
            if request.will_repeat:
                self._most_requested = max(self._most_requested, request.count)
            if self._most_requested:
                self._refill_timer = threading.Timer(_HEAD_START, self._refill, (request.modules,))
                self._refill_timer.name, self._refill_timer.daemon = "spawnsafe-spares", True
                self._refill_timer.start()
        return lambda: taken

    def start_early(self, modules: list[str]) -> None:
        """Do nothing: each child needs a spare of its own."""

    def close(self) -> None:
        with self._lock:
            self._cancel_refill()
            self._discard_all()

    def close_after_fork(self) -> None:
        for spare in self._spares:
            spare.child.link.close()

    def _take(self, request: Request) -> list[IdleChild]:
        try:
            for _ in range(2):
                while len(self._spares) < request.count:
                    self._start(request.modules)
                if all(spare.is_usable(request) for spare in self._spares[: request.count]):
                    taken, self._spares = self._spares[: request.count], self._spares[request.count :]
                    with contextlib.suppress(psutil.Error):
                        self._memory_each = psutil.Process(taken[0].child.popen.pid).memory_info().rss
                    return [spare.child for spare in taken]
                self._discard_all()
        except BaseException:
            self._discard_all()
            raise
        return []

    def _refill(self, modules: list[str]) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._refill_timer is threading.current_thread():
                # Spares take at most half of the free memory.
                room = psutil.virtual_memory().available // (2 * self._memory_each or 1)
                for _ in range(min(self._most_requested - len(self._spares), room)):
                    self._start(modules)

    def _start(self, modules: list[str]) -> None:
        conditions, (link, far_end) = StartConditions.now(), multiprocessing.Pipe()
        with far_end:
            popen = spawn_child(
                "spawnsafe-spare", Call(_run_spare, far_end, modules), mp_internals.stock_popen("spawn")
            )
        self._spares.append(_Spare(IdleChild(popen, link), conditions, modules))

    def _cancel_refill(self) -> None:
        if self._refill_timer is not None:
            self._refill_timer.cancel()
            self._refill_timer = None

    def _discard_all(self) -> None:
        while self._spares:
            self._spares.pop().child.discard()


def _run_spare(link: Any, modules: list[str]) -> Any:
    """Runs in a spare, in place of the unpickling of its Process."""
    with link:
        try:
            importer = Importer()
            link.send(importer.import_all(modules))
        except (OSError, KeyboardInterrupt):
            os._exit(0)
        return idle.wait_for_process(link, importer)
