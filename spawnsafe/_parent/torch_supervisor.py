"""Supervises ranks that `torch.multiprocessing.start_processes` starts."""

from __future__ import annotations

import logging
from typing import Any

from spawnsafe._child.rank import load_torch_rank, run_torch_rank
from spawnsafe._ipc.protocol import RankFailure, Stage, Status
from spawnsafe._parent import errors
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._platform import system
from spawnsafe._upstream import torch_internals

_torch_log = logging.getLogger("torch.multiprocessing.spawn")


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
        return errors.for_rank(cause, self.monitor.popens[cause.process].pid, self.monitor.exit_code(cause), original)

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        """Stop the ranks. After a failure, log the lines that torch logs, unless the launch will be tried again."""
        is_final = self.cause and (self.is_joined_later or self.cause.stage not in (Stage.LAUNCH_ON_IMPORT, Stage.LOAD))
        popens = [self.monitor.popens[index] for index in self.monitor.running()] if is_final else []
        for popen in popens:
            _torch_log.warning("Terminating process %s via signal SIGTERM", popen.pid)
        super()._stop(grace_period, interrupted)
        for popen in popens:
            if popen.returncode == system.KILLED:
                _torch_log.warning(
                    "Unable to shutdown process %s via SIGTERM , forcefully exiting via SIGKILL", popen.pid
                )
