"""The parent's way in to warm starts: reserves idle children, and starts processes in them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from multiprocessing import util
from typing import TYPE_CHECKING, Any, TypeVar

from spawnsafe._child import worker
from spawnsafe._ipc.process_stub import Popen
from spawnsafe._pickling.converter import Call
from spawnsafe._platform import linux, system
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import Report
from spawnsafe._upstream import mp_internals
from spawnsafe._warm import preload
from spawnsafe._warm.idle import IdleChild
from spawnsafe._warm.inputs import ImportRecord, StartConditions
from spawnsafe._warm.source import CannotPreload, LoaderStart, Request, Source

if TYPE_CHECKING:
    from spawnsafe._ipc.payload_file import Part
    from spawnsafe._warm.templates import Templates

T = TypeVar("T")


class _Client:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.source: Source | None = None
        self.templates: Templates | None = None
        self._unfit: set[str] = set()
        # Why nothing can be imported ahead of need, and when that was found.
        self.problem: tuple[str, StartConditions] | None = None

    def get_source(self) -> Source:
        if self.source is None:
            self.source, self.templates = _new_source()
            util.Finalize(None, self.source.close, exitpriority=-200)
        return self.source

    def with_imports(self, ask: Callable[[Request], T], receiver: ReceiverImports, **details: Any) -> T | None:
        """Make a request, with fewer libraries each time that one is unfit. Return None if torch itself is."""
        if self.problem and not self.problem[1].still_hold(ImportRecord(), []):
            self.problem = None
        named = [name for name, importable in receiver.modules.items() if importable]
        while self.problem is None:
            modules = preload.wanted(named, receiver.script is not None, self._unfit)
            try:
                return ask(Request(modules, unfit=self._unfit, **details))
            except CannotPreload as error:
                for unit, why in error.args[0].items():
                    if preload.is_essential(unit):
                        self.problem = why, StartConditions.now()
                    else:
                        self._unfit.add(unit)
        return None


def _new_source() -> tuple[Source, Templates | None]:
    if system.HAS_FORK and linux.can_adopt_orphans():
        from spawnsafe._warm.fork_server import ForkServer
        from spawnsafe._warm.templates import Templates

        return (source := ForkServer()), Templates(source)
    from spawnsafe._warm.spares import Spares

    return Spares(), None


_client = _Client()


def _forget_after_fork() -> None:
    global _client
    for held in (_client.source, _client.templates):
        if held is not None:
            held.close_after_fork()
    _client = _Client()


system.after_fork_in_child(_forget_after_fork)


def start_early(script_is_imported: Callable[[], bool]) -> None:
    """Begin to import the libraries for later starts, while the caller goes on."""
    with _client.lock:
        if _client.source is None:
            _client.get_source().start_early(preload.wanted([], False, ()))  # finding the rest takes a while
            _client.get_source().start_early(preload.wanted([], script_is_imported(), ()))


def reserve(
    receiver: ReceiverImports,
    report: Report,
    count: int,
    *,
    for_ranks: bool = False,
    own_variables: Collection[str] = (),
    will_repeat: bool = True,
) -> AbstractContextManager[Popen]:
    """Ask for idle children, and give a function that starts a Process in one of them, or cold if none is left.

    The children are made while the caller goes on. If warm starts are ruled out, the report gets the reason.
    """
    with _client.lock:
        details = {"for_ranks": for_ranks, "own_variables": own_variables, "will_repeat": will_repeat}
        wait = _client.with_imports(_client.get_source().request, receiver, count=count, **details)
        if _client.problem:
            report.warnings.append(findings.finding_without_path("cold-start", "warm=True", _client.problem[0]))
    return _starting(wait or list, for_ranks)


@contextlib.contextmanager
def forking_ahead(loader: Any, count: int) -> Iterator[None]:
    """Begin to fork a loader's workers, which a `reserve_loaded` in the block takes if nothing has changed."""
    if (templates := _client.templates) is not None:
        with _client.lock:
            templates.fork_ahead(loader, count)
    try:
        yield
    finally:
        if templates is not None:
            with _client.lock:
                templates.drop_ahead(loader)


def reserve_loaded(start: LoaderStart, receiver: ReceiverImports) -> tuple[Popen, Part] | None:
    """Fork a loader's workers with the project imported, or return None. Say which part of the payload they lack."""
    with _client.lock:
        _client.get_source()
        forked = _client.templates and _client.templates.fork(start, lambda ask: _client.with_imports(ask, receiver))
    if not forked:
        return None
    children, part = forked
    return start.stack.enter_context(_starting(lambda: children)), part


@contextlib.contextmanager
def _starting(wait: Callable[[], list[IdleChild]], for_ranks: bool = False) -> Iterator[Popen]:
    @functools.cache
    def children() -> list[IdleChild]:
        with _client.lock:
            return wait()

    def popen(process: Any) -> Any:
        if for_ranks:
            process = mp_internals.ProcessStub(process.name, Call(worker.with_warm_workers, process).__reduce__)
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
