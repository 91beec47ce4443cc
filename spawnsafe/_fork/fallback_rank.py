"""Gives a rank of the fork fallback the few things in which fork's start differs from a plain fork."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from spawnsafe._base.options import Inherit, pass_on
from spawnsafe._fork.child import close_own_files
from spawnsafe._platform import linux, signal_handlers
from spawnsafe._project.modules import Project
from spawnsafe._state import logs, random_streams
from spawnsafe._state.parent_state import own_signal_handlers
from spawnsafe._upstream import python_internals


class Fallback:
    """Is made in the parent, and `running` is entered in each rank."""

    def __init__(self, packages: frozenset[str]) -> None:
        self._packages, self._streams = packages, random_streams.capture(for_ranks=True)
        self._handlers = own_signal_handlers(Project(packages))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Set the rank up. Afterwards, run its exit handlers and flush its files, as a spawned one would."""
        gc.freeze()  # from here on the collector lists only this process's own objects
        python_internals.forget_exit_handlers()
        python_internals.disown_finalizers()
        pass_on(Inherit(True, self._packages))
        linux.reset_signal_handlers()
        signal_handlers.install(self._handlers)
        for restore in self._streams.values() or [random_streams.renew]:
            restore()
        logs.keep_files(logs.files())
        logs.replace_handlers_on_basic_config()
        try:
            yield
        finally:
            python_internals.run_exit_handlers()
            close_own_files()
            linux.flush_native_output()
