"""Ranks started by `torch.multiprocessing.start_processes`."""

from __future__ import annotations

from typing import Any

from torch.multiprocessing.spawn import ProcessContext, ProcessExitedException, ProcessRaisedException

from spawnsafe._options import Options
from spawnsafe._ranks.inside import torch_entry
from spawnsafe._ranks.inside.orders import Job, Orders
from spawnsafe._ranks.supervision import postmortem, unattended
from spawnsafe._ranks.supervision.supervisor import Supervisor
from spawnsafe._ranks.transport.failure import Failure
from spawnsafe._ranks.warm.client import Helper
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn
from spawnsafe._upstream import torch_internals


class TorchRanks(Supervisor):
    arrive = staticmethod(torch_entry.arrive)

    def __init__(
        self,
        orders: Orders,
        options: Options,
        start_method: str,
        helper: Helper | None = None,
        *,
        nprocs: int,
        join: bool,
        **passed_on: Any,
    ) -> None:
        super().__init__(orders, options, start_method, helper)
        self._nprocs, self._passed_on = nprocs, passed_on
        orders.barrier = 0 if isinstance(orders.cargo, Job) else nprocs
        orders.parent_releases = join

    def _launch(self) -> None:
        try:
            with self._own_start_method() as method:
                self._stock = torch_internals.torch_launcher().start_processes(
                    torch_entry.run_rank, nprocs=self._nprocs, join=False, start_method=method, **self._passed_on
                )
        finally:
            self._close_shipment()
            del self._orders  # the ranks have it; here it would only keep the caller's objects alive

    def is_over(self) -> bool:
        return not self.watch.running()

    def has_loaded(self) -> bool:
        return len(self.board.posted("loaded")) == self._nprocs

    def _error_for(self, cause: Failure, original: BaseException | None) -> BaseException:
        index, pid, code = cause.process, self.watch.popens[cause.process].pid, cause.exit_code or 0
        if not cause.text:
            name = postmortem.signal_name(code) if code < 0 else None
            return ProcessExitedException(f"process {index} {postmortem.ending(code)}", index, pid, code, name)
        message = f"\n\n-- Process {index} terminated with the following error:\n{cause.text}"
        error = ProcessRaisedException(message, index, pid)
        error.__cause__ = original
        return error

    def context(self) -> ProcessContext:
        unattended.add(self)
        return SupervisedContext(self, self._stock)


class SupervisedContext(ProcessContext):
    def __init__(self, ranks: TorchRanks, stock: ProcessContext) -> None:
        super().__init__(stock.processes, stock.error_files)
        self._ranks, self._has_warned = ranks, False

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """As torch's: wait until a rank ends, and return whether all have."""
        ranks, joined = self._ranks, len(self.processes) - len(self.sentinels)
        try:
            ranks.wait(lambda: ranks.is_over() or len(ranks.watch.exit_codes) > joined, timeout, grace_period)
        finally:
            for index in ranks.watch.exit_codes:
                self.sentinels.pop(ranks.watch.popens[index].sentinel, None)
        left_out = [] if self._has_warned else ranks.load_remarks()
        if ranks.is_over():
            ranks.release()
        self._has_warned |= bool(left_out)
        warn(Report(warnings=findings.left_out(left_out)))
        return ranks.is_over()
