"""pdb on the job's terminal, for one process at a time."""

from __future__ import annotations

import functools
import os
import pdb
import sys
import threading
from types import FrameType
from typing import Any

from spawnsafe._ipc import stack_file
from spawnsafe._platform.terminal import Terminal

# A step keeps the terminal for this long. One that takes longer may be waiting for a rank that wants its turn.
_TIME_TO_STEP = 2.0


def stop_in(frame: FrameType, header: str | None, options: dict[str, Any]) -> None:
    name = stack_file.this_process.name or f"process {os.getpid()}"
    try:
        debugger = _debugger(name, threading.get_ident())
    except OSError:
        return _say_once(
            f"spawnsafe: {name} goes on past the breakpoint at {frame.f_code.co_filename}:{frame.f_lineno}, "
            "because the job has no terminal for a prompt."
        )
    debugger.header = header
    return debugger.set_trace(frame, **options)


class _Debugger(pdb.Pdb):
    def __init__(self, name: str, terminal: Terminal) -> None:
        super().__init__(stdin=terminal.input, stdout=terminal.output, nosigint=True)
        self.prompt = f"[{name}] (Pdb) "
        self.header: str | None = None
        self._name, self._terminal = name, terminal
        self._has_turn = self._is_continuing = False
        self._timer: threading.Timer | None = None

    def interaction(self, *args: Any) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        if not self._has_turn:
            self._set_turn(True)
            self.message(f"\nspawnsafe: {self._name} has stopped" + (f": {self.header}" if self.header else ""))
        self._is_continuing = False
        try:
            super().interaction(*args)
        finally:
            self._timer = threading.Timer(0 if self._is_continuing else _TIME_TO_STEP, self._set_turn, (False,))
            self._timer.daemon = True
            self._timer.start()
            if self._is_continuing:  # the thread would wait for the GIL, which the program may not give up
                self._timer.join()

    def set_continue(self) -> None:
        self._is_continuing = True
        super().set_continue()

    def _set_turn(self, has_turn: bool) -> None:
        self._terminal.set_locked(has_turn)
        self._has_turn = has_turn


@functools.cache
def _debugger(name: str, thread: int) -> _Debugger:
    return _Debugger(name, Terminal())


@functools.cache
def _say_once(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
