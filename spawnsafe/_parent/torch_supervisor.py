"""Supervises ranks that `torch.multiprocessing.start_processes` starts."""

from __future__ import annotations

import logging
from typing import Any

from torch.multiprocessing.spawn import ProcessContext

from spawnsafe._base.tracebacks import short_traceback
from spawnsafe._child.rank import load_torch_rank, run_torch_rank
from spawnsafe._ipc.protocol import RankFailure, Stage, Status
from spawnsafe._parent import errors, unjoined
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._platform import system
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn
from spawnsafe._upstream import torch_internals

_torch_log = logging.getLogger("torch.multiprocessing.spawn")


class TorchSupervisor(Supervisor):
    load_in_child = staticmethod(load_torch_rank)

    def __init__(self, *args: Any, **launcher_options: Any) -> None:
        super().__init__(*args)
        self._launcher_options = launcher_options
        self._is_joined_later = False

    def context(self) -> ProcessContext:
        """Return what `join=False` gives the caller."""
        self._is_joined_later = True
        unjoined.add(self)
        return SupervisedContext(self, self._stock_context)

    def is_over(self) -> bool:
        return not self.monitor.running()

    def has_loaded(self) -> bool:
        return self.status.ranks_with(Status.LOADED).issuperset(self.monitor.running())

    def _call_launcher(self, start_method: str, nprocs: int) -> None:
        self._stock_context = torch_internals.torch_launcher().start_processes(
            run_torch_rank, nprocs=nprocs, join=False, start_method=start_method, **self._launcher_options
        )

    def _error_for(self, cause: RankFailure, original: BaseException | None) -> BaseException:
        return errors.for_rank(cause, self.monitor.popens[cause.process].pid, self.monitor.exit_code(cause), original)

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        """Stop the ranks. After a failure, log the lines that torch logs, unless the launch will be tried again."""
        may_retry = (
            self.cause and self.cause.stage in (Stage.LAUNCH_ON_IMPORT, Stage.LOAD) and not self._is_joined_later
        )
        popens = (
            [self.monitor.popens[index] for index in self.monitor.running()] if self.cause and not may_retry else []
        )
        for popen in popens:
            _torch_log.warning("Terminating process %s via signal SIGTERM", popen.pid)
        super()._stop(grace_period, interrupted)
        for popen in popens:
            if popen.returncode == system.KILLED:
                _torch_log.warning(
                    "Unable to shutdown process %s via SIGTERM , forcefully exiting via SIGKILL", popen.pid
                )


class SupervisedContext(ProcessContext):
    def __init__(self, supervisor: TorchSupervisor, stock: ProcessContext) -> None:
        super().__init__(stock.processes, stock.error_files)
        self._supervisor, self._has_warned = supervisor, False

    @short_traceback
    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until a rank ends, and return whether all have, as torch's does."""
        supervisor, monitor = self._supervisor, self._supervisor.monitor
        joined = len(self.processes) - len(self.sentinels)
        try:
            supervisor.wait(lambda: supervisor.is_over() or len(monitor.exit_codes) > joined, timeout, grace_period)
        finally:
            for index in monitor.exit_codes:
                self.sentinels.pop(monitor.popens[index].sentinel, None)
        left_out = []
        if not self._has_warned and supervisor.has_loaded():
            self._has_warned, left_out = True, supervisor.load_remarks()
        if supervisor.is_over():
            supervisor.release()
        warn(Report(warnings=findings.left_out(left_out)))
        return supervisor.is_over()
