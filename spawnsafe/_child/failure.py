"""Describes an exception in a rank for the parent: its text, and whether it can be the launch's true cause."""

from __future__ import annotations

import errno
import re
import threading
import time
import traceback

from spawnsafe._ipc.protocol import RankFailure, ScriptImportError, Stage
from spawnsafe._platform import system
from spawnsafe._upstream import mp_internals

# What gloo, NCCL and the store say when a peer has gone.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Socket closed|remote process exited"
    r"|ncclRemoteError|communicator was aborted|Connection was likely closed|Read error \[|Application timeout caused"
)
_COLLECTIVE_LIBRARY = re.compile(r"gloo|nccl|c10d|torch\.distributed", re.IGNORECASE)
_EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)
_DEVICE_OR_MEMORY = re.compile(r"CUDA|cuDNN|HIP error|XPU|out of memory|can't allocate memory|unable to mmap")


class MissingGlobalError(NameError):
    """A child with torch's start lacks a global that its code needs."""


def describe(error: BaseException, process: int, rank: int, stage: Stage) -> RankFailure:
    when = time.monotonic()
    if isinstance(error, SystemExit):
        code = system.exit_code_for(error.code) if isinstance(error.code, int) else 1
        return RankFailure(process, rank, when, stage, chosen_code=code)
    if stage is Stage.START and (isinstance(error, ScriptImportError) or mp_internals.is_start_during_import(error)):
        stage = Stage.IMPORT
    elif isinstance(error, MissingGlobalError):
        stage = Stage.LOAD
    elif stage is Stage.LOAD and not is_objects_fault(error):
        stage = Stage.START
    text, summary = "".join(traceback.format_exception(error)), _message(error).partition("\n")[0][:200]
    lost_peer = _is_peer_lost_error(error) or _is_peer_lost_error(error.__cause__)
    return RankFailure(process, rank, when, stage, text, summary, lost_peer)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and (error.code is None or (isinstance(error.code, int) and not error.code))


def is_objects_fault(error: BaseException) -> bool:
    """False for a shortage or a device error, which would strike a forked rank too and so must not lead to fork."""
    if isinstance(error, OSError):
        return error.errno not in _EXHAUSTED
    if isinstance(error, RuntimeError):
        return not _DEVICE_OR_MEMORY.search(_message(error))
    return isinstance(error, Exception) and not isinstance(error, MemoryError)


def follows_interrupt(error: BaseException | None) -> bool:
    """True for a KeyboardInterrupt, and for an exception that was raised while one was being handled."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, KeyboardInterrupt):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def _is_peer_lost_error(error: BaseException | None) -> bool:
    """True if a link between ranks broke. The same error from any other connection is the rank's own."""
    if error is None:
        return False
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    raised_in = modules[-1] if modules else ""
    if isinstance(error, ConnectionResetError | BrokenPipeError | EOFError):
        return raised_in == "multiprocessing.connection"
    if isinstance(error, RuntimeError) and _PEER_GONE.search(message := _message(error)):
        return raised_in.startswith(("torch.distributed", "torch.autograd")) or bool(
            _COLLECTIVE_LIBRARY.search(message)
        )
    return isinstance(error, threading.BrokenBarrierError)


def _message(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0][:4000]  # unlike `str`, this can't raise
