"""Finds out whether torch's start works for workers, where the source leaves that open.

The first worker's start then waits for its import. If that reaches a process start, or does not bind a name that the
worker needs, torch would have failed, and the workers get fork's start.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
from typing import Any

from spawnsafe._ipc.protocol import Stage
from spawnsafe._parent import preflight
from spawnsafe._platform import system
from spawnsafe._project.receiver_imports import ReceiverImports

# Whether a trial has passed, by what was in doubt.
_verdicts: dict[object, bool] = {}
_ANY_IMPORT = "the script's import"


def note_failed_import() -> None:
    """Send the script by value from now on. Its top may be one that can't run twice, as it need not under fork."""
    _verdicts[_ANY_IMPORT] = False


def prepare(request: preflight.Request) -> preflight.Prepared:
    """Do the preflight, allowing for the trials so far."""
    if not _verdicts.get(_ANY_IMPORT, True):
        request = dataclasses.replace(request, can_import_script=False)
    prepared = preflight.prepare(request)
    if _verdicts.get(prepared.packer.receiver.doubts(), True):
        return prepared
    prepared.payload.close()
    return preflight.prepare(request.second_attempt(prepared.packer, Stage.START) or request)


class Trial(contextlib.ExitStack):
    """One child's start. `childs_end` is a pipe for the child's answer, or None if the answer is known."""

    def __init__(self, receiver: ReceiverImports) -> None:
        super().__init__()
        self.childs_end: Any = None
        self._doubts = receiver.doubts()
        if self._doubts and self._doubts not in _verdicts:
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
