"""Finds out whether workers can import the script, where the source leaves that open.

The first worker's start then waits for its import. If that reaches a process start, or does not bind a name that the
worker needs, torch would have failed, and the workers get fork's start. If it fails with fork's start, the script's
code goes by value.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
from typing import Any

from spawnsafe._parent import preflight
from spawnsafe._pickling.pack import Packer
from spawnsafe._platform import system

# Whether a trial has passed, by what was in doubt.
_verdicts: dict[object, bool] = {}
_REPEATED_IMPORT = "the script's top can run again"


def note_failed_import() -> None:
    _verdicts[_REPEATED_IMPORT] = False


def prepare(request: preflight.Request) -> preflight.Prepared:
    """Do the preflight, allowing for the trials so far."""
    request = dataclasses.replace(request, can_import_script=_verdicts.get(_REPEATED_IMPORT, True))
    prepared = preflight.prepare(request)
    if _verdicts.get(doubts_of(prepared.packer), True):
        return prepared
    prepared.payload.close()
    return preflight.prepare(dataclasses.replace(request, torch_failure="torch's child would fail while it starts"))


def doubts_of(packer: Packer) -> object:
    return _REPEATED_IMPORT if packer.receiver.script and packer.start.has_parents_state else packer.receiver.doubts()


class Trial(contextlib.ExitStack):
    """One child's start. `childs_end` is a pipe for the child's answer, or None if the answer is known."""

    def __init__(self, doubts: object) -> None:
        super().__init__()
        self.childs_end: Any = None
        self._doubts = doubts
        if doubts and doubts not in _verdicts:
            self._answer, self.childs_end = map(self.enter_context, multiprocessing.Pipe(duplex=False))

    def passes(self, popen: Any) -> bool:
        """Wait for the child's import. If that has raised, end the child and return False."""
        if self.childs_end is None:
            return True
        try:
            while not system.wait_for_any([self._answer, popen.sentinel], 60):
                pass
            # A child that has died of anything else is the caller's to notice, as under multiprocessing.
            _verdicts[self._doubts] = not self._answer.poll() or self._answer.recv()
        except BaseException:
            popen.kill()
            popen.wait()
            raise
        if not _verdicts[self._doubts]:
            popen.wait()
            popen.close()
        return _verdicts[self._doubts]
