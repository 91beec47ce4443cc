"""Gives the parent's state to a stock pool's workers once a task comes that torch's start could not have run.

A pool starts its workers before it has any task, so they have torch's start. Each fetches the state at its first such
task, through the thread with which multiprocessing hands out descriptors.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import weakref
from typing import Any

from spawnsafe._base.options import Options
from spawnsafe._child import late_state
from spawnsafe._ipc.payload_file import PayloadFile
from spawnsafe._parent import preflight
from spawnsafe._pickling.converter import Call
from spawnsafe._platform import running_child
from spawnsafe._project.receiver_imports import ReceiverImports
from spawnsafe._report import findings
from spawnsafe._report.report import warn
from spawnsafe._upstream import mp_internals


class Offer:
    """Gives the step with which a task asks for the state. That is packed once for the whole pool."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._step: Call | None = None

    def __call__(self, receiver: ReceiverImports) -> Call:
        if self._step is None:
            packer, payload, report = preflight.prepare_state_alone(ReceiverImports(receiver.script), self._options)
            if not report.ok or packer.state is None:
                raise findings.refusal(report)
            warn(report)
            state = packer.state.before_import(is_trial=False), (file := PayloadFile(payload, 1, "spawn"))
            address, withdraw = mp_internals.serve_repeatedly(functools.partial(_send, state))
            weakref.finalize(self, withdraw)
            weakref.finalize(self, file.close)
            self._step, self._inherited = Call(late_state.take, address), packer.receiver.inherited
        receiver.inherited = self._inherited
        return self._step


def _send(state: object, link: Any, pid: int) -> None:
    worker = next((child for child in multiprocessing.active_children() if child.pid == pid), None)
    with contextlib.suppress(EOFError, OSError):  # the pool has been terminated
        running_child.send(link, state, worker and mp_internals.popen_of(worker))
