"""Supervises ranks that `torch.multiprocessing.start_processes` starts, and raises torch's errors for them."""

from __future__ import annotations

import functools
import logging
import sys
from typing import Any

from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from spawnsafe._child.rank import load_torch_rank, run_torch_rank
from spawnsafe._ipc.protocol import RankFailure, Stage, Status
from spawnsafe._parent import diagnosis
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._platform import system
from spawnsafe._upstream import torch_internals

_torch_log = logging.getLogger("torch.multiprocessing.spawn")
_CAUSE: Any = vars(BaseException)["__cause__"]
_TRACEBACK_PRINTERS = ("traceback", "exceptiongroup", "IPython")  # on Python 3.10 the second patches the first


class RankStartError(ProcessRaisedException, ProcessExitedException):
    """An exception in a rank before it entered `fn`. Under torch only the rank's exit code would have been seen."""

    def __init__(self, message: str, index: int, pid: int, exit_code: int = 1, signal_name: str | None = None) -> None:
        ProcessExitedException.__init__(self, message, index, pid, exit_code, signal_name)


class TorchSupervisor(Supervisor):
    load_in_child = staticmethod(load_torch_rank)
    is_joined_later = False

    def __init__(self, *args: Any, **launcher_options: Any) -> None:
        super().__init__(*args)
        self._launcher_options = launcher_options

    def is_over(self) -> bool:
        return not self.monitor.running()

    def has_loaded(self) -> bool:
        return self.status.ranks_with(Status.LOADED).issuperset(self.monitor.running())

    def _call_launcher(self, start_method: str, nprocs: int) -> None:
        self.stock_context = torch_internals.torch_launcher().start_processes(
            run_torch_rank, nprocs=nprocs, join=False, start_method=start_method, **self._launcher_options
        )

    def _error_for(self, cause: RankFailure, original: BaseException | None) -> BaseException:
        """Return torch's exception for a failed rank, with the rank's own exception as its `__cause__`."""
        index, pid, exit_code = cause.process, self.monitor.popens[cause.process].pid, self.monitor.exit_code(cause)
        if not cause.text:
            message = f"process {index} {diagnosis.ending(exit_code)}"
            return ProcessExitedException(message, index, pid, exit_code, system.signal_name(exit_code))
        message = f"\n\n-- Process {index} terminated with the following error:\n{cause.text}"
        error = (ProcessRaisedException if cause.stage is Stage.RUN else RankStartError)(message, index, pid)
        _keep_cause_out_of_tracebacks()
        vars(error)["_rank_error"], error.__suppress_context__ = original, True
        return error

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        """Stop the ranks. After a failure, log the lines that torch logs, unless the launch will be tried again."""
        is_final = self.cause and (self.is_joined_later or self.cause.stage not in (Stage.IMPORT, Stage.LOAD))
        popens = [self.monitor.popens[index] for index in self.monitor.running()] if is_final else []
        for popen in popens:
            _torch_log.warning("Terminating process %s via signal SIGTERM", popen.pid)
        super()._stop(grace_period, interrupted)
        for popen in popens:
            if popen.returncode == system.KILLED:
                _torch_log.warning(
                    "Unable to shutdown process %s via SIGTERM , forcefully exiting via SIGKILL", popen.pid
                )


def stock_load_error(error: Exception | None) -> Exception | None:
    """Return what torch would have raised for a rank that failed to load with this error."""
    if not isinstance(error, RankStartError):
        return None
    index, pid = error.error_index, getattr(error, "error_pid", None) or vars(error)["pid"]
    return ProcessExitedException(f"process {index} {diagnosis.ending(1)}", index, pid, 1)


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
