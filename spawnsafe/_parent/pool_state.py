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


def offer(receiver: ReceiverImports, options: Options) -> None:
    """Let the tasks for a worker with torch's start ask for the state. It is packed when the first one does."""
    receiver.state_step = functools.cache(functools.partial(_pack, weakref.ref(receiver), options))


def _pack(reference: weakref.ref[ReceiverImports], options: Options) -> Call:
    receiver: Any = reference()
    packer, payload, report = preflight.prepare_state_alone(ReceiverImports(receiver.script), options)
    if not report.ok:
        raise findings.refusal(report)
    warn(report)
    assert packer.state is not None
    receiver.inherited = packer.receiver.inherited
    state = packer.state.before_import(is_trial=False), (file := PayloadFile(payload, 1, "spawn"))
    address, withdraw = mp_internals.serve_repeatedly(functools.partial(_send, state))
    weakref.finalize(receiver, withdraw)
    weakref.finalize(receiver, file.close)
    return Call(late_state.take, address)


def _send(state: object, link: Any, pid: int) -> None:
    worker = next((child for child in multiprocessing.active_children() if child.pid == pid), None)
    with contextlib.suppress(EOFError, OSError):  # the pool has been terminated
        running_child.send(link, state, worker and mp_internals.popen_of(worker))
