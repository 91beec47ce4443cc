"""What is known of a rank that failed."""

from __future__ import annotations

import enum
import errno
import re
import signal
import threading
import time
import traceback
from dataclasses import dataclass

from spawnsafe._upstream import mp_internals

# For a rank that did not finish, and whose real exit code went to someone else.
LOST_EXIT_CODE = 255
# What a rank sees when a peer has gone: from gloo, NCCL and the store, or from a pipe or barrier.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|Socket closed|remote process exited"
    r"|ncclRemoteError|communicator was aborted|Connection was likely closed|Read error \[|Application timeout caused"
)
_EXHAUSTED = (errno.ENOMEM, errno.ENOSPC, errno.EMFILE, errno.ENFILE)
_DEVICE_OR_MEMORY = re.compile(r"CUDA|cuDNN|HIP error|XPU|out of memory|can't allocate memory|unable to mmap")


class Stage(enum.Enum):
    START = enum.auto()  # importing the script, or anything that is not an object's fault
    LAUNCH_ON_IMPORT = enum.auto()  # the import reached a launch, so the script has no guard after all
    LOAD = enum.auto()
    RUN = enum.auto()


@dataclass
class Failure:
    process: int
    rank: int  # the same as `process`, except under XLA
    when: float
    stage: Stage
    text: str = ""  # the traceback; empty if the process exited or was killed
    summary: str = ""
    bystander: bool = False
    exit_code: int | None = None
    chosen_code: int | None = None  # what it gave to `sys.exit`, which stands even if it then has to be stopped

    def precedence(self) -> tuple[bool, bool, float]:
        """The lowest is the cause. A `finally` block can make the true one report after those it brought down."""
        return self.bystander, self.exit_code == -signal.SIGTERM, self.when


def caught(process: int, rank: int, stage: Stage, error: BaseException) -> Failure:
    failure = Failure(process, rank, time.monotonic(), stage)
    if isinstance(error, SystemExit):
        failure.chosen_code = error.code % 256 if isinstance(error.code, int) else 1
        return failure
    failure.text = "".join(traceback.format_exception(error))
    failure.summary = _message(error).partition("\n")[0][:200]
    failure.bystander = _tells_of_a_lost_peer(error) or _tells_of_a_lost_peer(error.__cause__)
    failure.bystander |= isinstance(error, EOFError) and "connection.py" in failure.text
    if stage is Stage.START and mp_internals.is_start_during_import(error):
        failure.stage = Stage.LAUNCH_ON_IMPORT
    elif stage is Stage.LOAD and not is_objects_fault(error):
        failure.stage = Stage.START
    return failure


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and (error.code is None or (isinstance(error.code, int) and not error.code))


def _tells_of_a_lost_peer(error: BaseException | None) -> bool:
    if isinstance(error, ConnectionResetError | BrokenPipeError | threading.BrokenBarrierError):
        return True
    return isinstance(error, RuntimeError) and bool(_PEER_GONE.search(_message(error)))


def _message(error: BaseException) -> str:
    return traceback.format_exception_only(error)[0][:4000]  # unlike `str`, this can't raise


def is_objects_fault(error: BaseException) -> bool:
    """A shortage or a device error would strike a forked rank as well, so it must not lead to fork."""
    if isinstance(error, OSError):
        return error.errno not in _EXHAUSTED
    if isinstance(error, RuntimeError):
        return not _DEVICE_OR_MEMORY.search(_message(error))
    return isinstance(error, Exception) and not isinstance(error, MemoryError)
