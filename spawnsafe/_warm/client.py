"""The parent's way in to warm starts: reserves idle children, and starts processes in them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from multiprocessing import util
from typing import Any

from spawnsafe._ipc.process_stub import Popen
from spawnsafe._platform import linux, system
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import Report
from spawnsafe._upstream import mp_internals
from spawnsafe._warm import preload
from spawnsafe._warm.idle import IdleChild
from spawnsafe._warm.inputs import ImportRecord, StartConditions
from spawnsafe._warm.source import CannotPreload, Request, Source


class _Client:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.source: Source | None = None
        self._unfit: set[str] = set()
        # Why nothing can be imported ahead of need, and when that was found.
        self._problem: tuple[str, StartConditions] | None = None

    def request(self, receiver: ReceiverImports, report: Report, **details: Any) -> Callable[[], list[IdleChild]]:
        if self.source is None:
            self.source = _new_source()
            util.Finalize(None, self.source.close, exitpriority=-200)
        if self._problem and not self._problem[1].still_hold(ImportRecord(), []):
            self._problem = None
        named = [name for name, importable in receiver.modules.items() if importable]
        while self._problem is None:
            modules = preload.wanted(named, receiver.script is not None, self._unfit)
            try:
                return self.source.request(Request(modules, unfit=self._unfit, **details))
            except CannotPreload as error:
                for package, why in error.args[0].items():
                    if preload.is_core(package):
                        self._problem = why, StartConditions.now()
                    else:
                        self._unfit.add(package)
        report.warnings.append(findings.finding_without_path("cold-start", "warm=True", self._problem[0]))
        return list


def _new_source() -> Source:
    if system.HAS_FORK and linux.can_adopt_orphans():
        from spawnsafe._warm.fork_server import ForkServer

        return ForkServer()
    from spawnsafe._warm.spares import Spares

    return Spares()


_client = _Client()


def _forget_after_fork() -> None:
    global _client
    if _client.source is not None:
        _client.source.close_after_fork()
    _client = _Client()


system.after_fork_in_child(_forget_after_fork)


@contextlib.contextmanager
def reserve(
    receiver: ReceiverImports,
    report: Report,
    count: int,
    *,
    for_ranks: bool = False,
    own_variables: Collection[str] = (),
    will_repeat: bool = True,
) -> Iterator[Popen]:
    """Ask for idle children, and yield a function that starts a Process in one of them, or cold if none is left.

    The children are made while the caller goes on. If warm starts are ruled out, the report gets the reason.
    """
    with _client.lock:
        details = {"for_ranks": for_ranks, "own_variables": own_variables, "will_repeat": will_repeat}
        children = functools.cache(_client.request(receiver, report, count=count, **details))

    def popen(process: Any) -> Any:
        if not children():
            return mp_internals.stock_popen("spawn")(process)
        started = children()[0].start(process)
        children().pop(0).link.close()
        return started

    try:
        yield popen
    finally:
        while children():
            children().pop().discard()
