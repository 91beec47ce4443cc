"""Makes torch's exceptions for a failed rank, so that every `except` clause that catches stock's error catches ours."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from spawnsafe._ipc.protocol import RankFailure, Stage
from spawnsafe._parent import diagnosis
from spawnsafe._platform import system

_CAUSE: Any = vars(BaseException)["__cause__"]
_TRACEBACK_PRINTERS = ("traceback", "exceptiongroup", "IPython")  # on Python 3.10 the second patches the first


class WrongCall(TypeError, ProcessRaisedException):
    """A call of `fn` that is certain to fail. Under torch the ranks would have started, and each raised TypeError."""

    def __init__(self, message: str, index: int = 0, pid: int | None = None) -> None:
        ProcessRaisedException.__init__(self, message, index, pid or os.getpid())


class RankStartError(ProcessRaisedException, ProcessExitedException):
    """An exception in a rank before it entered `fn`. Under torch only the rank's exit code would have been seen."""

    def __init__(self, message: str, index: int, pid: int, exit_code: int = 1, signal_name: str | None = None) -> None:
        ProcessExitedException.__init__(self, message, index, pid, exit_code, signal_name)


def for_rank(cause: RankFailure, pid: int, exit_code: int, original: BaseException | None) -> Exception:
    """Return torch's exception for a failed rank, with the rank's own exception as its `__cause__`."""
    index = cause.process
    if not cause.text:
        message = f"process {index} {diagnosis.ending(exit_code)}"
        return ProcessExitedException(message, index, pid, exit_code, system.signal_name(exit_code))
    message = f"\n\n-- Process {index} terminated with the following error:\n{cause.text}"
    error = (ProcessRaisedException if cause.stage is Stage.RUN else RankStartError)(message, index, pid)
    _keep_cause_out_of_tracebacks()
    vars(error)["_rank_error"], error.__suppress_context__ = original, True
    return error


def stock_load_error(error: Exception | None) -> Exception | None:
    """Return what torch would have raised for a rank that failed to load with this error."""
    if not isinstance(error, RankStartError):
        return None
    index, pid = error.error_index, getattr(error, "error_pid", None) or vars(error)["pid"]
    return ProcessExitedException(f"process {index} {diagnosis.ending(1)}", index, pid, 1)


def add_notes(error: BaseException, lines: list[str]) -> None:
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), *lines]
    if sys.version_info < (3, 11) and lines:  # its tracebacks don't show notes
        print(*lines, sep="\n", file=sys.stderr)


@functools.cache
def _keep_cause_out_of_tracebacks() -> None:
    """Give torch's class a `__cause__` that programs can read, but that tracebacks don't print.

    torch's message already holds the rank's traceback, and Python has no flag that hides a cause.
    """

    def get(error: BaseException) -> BaseException | None:
        reader = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        return _CAUSE.__get__(error) or (None if reader in _TRACEBACK_PRINTERS else vars(error).get("_rank_error"))

    def assign(error: BaseException, cause: BaseException | None) -> None:
        vars(error).pop("_rank_error", None)
        _CAUSE.__set__(error, cause)

    type.__setattr__(ProcessRaisedException, "__cause__", property(get, assign))
