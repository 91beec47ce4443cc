"""Supervises ranks that `xmp.spawn` starts: a pool with a process for each chip, and a thread for each device."""

from __future__ import annotations

import contextlib
import threading
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Any

import torch_xla.distributed.xla_multiprocessing as xmp

from spawnsafe._child.xla import load_xla_process, run_device
from spawnsafe._ipc.protocol import RankFailure, Stage, Status
from spawnsafe._ipc.status_dir import StatusDir
from spawnsafe._parent import diagnosis, errors, start
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._platform import system
from spawnsafe._upstream import xla_internals


class XlaSupervisor(Supervisor):
    load_in_child = staticmethod(load_xla_process)
    failed_rank_exits = False  # a process stays when one of its devices fails

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._caller: threading.Thread | None = None
        self._starting = threading.Lock()
        self._pool_size: int | None = None
        self._stock_error: BaseException | None = None
        self._returned = self._over = False

    def is_over(self) -> bool:
        return self._over

    def has_loaded(self) -> bool:
        return self._over or len(self.status.ranks_with(Status.LOADED)) == self._pool_size

    def release(self) -> None:
        if self._caller is not None and self._caller.is_alive():
            self._caller.join(5)
        super().release()

    def _call_launcher(self, start_method: str, nprocs: int) -> None:
        # `xmp.spawn` blocks until every device returns, even after a failure, so it gets a thread.
        # It is not a daemon, because the threads of a forked rank would inherit that.
        self._caller = threading.Thread(
            target=self._call_stock, args=(start_method,), name="spawnsafe-xla", daemon=False
        )
        self._caller.start()
        while len(self.monitor.popens) != self._pool_size and self._caller.is_alive():
            self._caller.join(0.005)

    def _call_stock(self, start_method: str) -> None:
        try:
            xmp.spawn(run_device, start_method=start_method)
        except BaseException as error:
            self._stock_error = error
        finally:
            self._returned = True
            self.status.wake_parent()

    def _start_process(self, process: BaseProcess) -> Any:
        with self._starting:
            self._pool_size = xla_internals.pool_size(process)
            return super()._start_process(process)

    def _stop(self, grace_period: float | None = None, interrupted: bool = False) -> None:
        with self._starting:  # a process that is being started now must be among those stopped
            self._config = None
        super()._stop(grace_period, interrupted)

    def _poll(self) -> None:
        returned = self._returned
        super()._poll()
        if returned and self._stock_error is not None and not self.monitor.failures():
            # Such as a pool that would not start, or a rank's `sys.exit(0)`.
            self.pending_error, self._stock_error = self._stock_error, None
        self._over = returned

    @staticmethod
    def _is_harmless_exit(status: StatusDir, index: int) -> bool:
        """True once all of a process's devices have returned. If the pool does mind, `xmp.spawn` raises by itself."""
        ordinals = _ordinals(status, index)
        return bool(ordinals) and status.ranks_with(Status.DEVICE_DONE).issuperset(ordinals)

    def _error_for(self, cause: RankFailure, original: BaseException | None) -> BaseException:
        if original is not None:
            error = original
        elif cause.text:
            error = RuntimeError(f"an exception that can't be sent was raised:\n{cause.text}")
        else:
            return BrokenProcessPool(self._describe_death(cause))
        where = f"the rank with ordinal {cause.rank}" if cause.stage is Stage.RUN else f"XLA process {cause.process}"
        errors.add_notes(error, [f"Raised in {where}."])
        return error

    def _describe_death(self, cause: RankFailure) -> str:
        process, code = cause.process, self.monitor.exit_code(cause)
        if code == system.TERMINATED:  # the pool's answer to another process that has left, even with exit code 0
            by_itself = (pair for pair in self.monitor.exit_codes.items() if pair[1] not in (code, system.KILLED))
            process, code = next(by_itself, (process, code))
        ordinals = _ordinals(self.status, process)
        ranks = f" (ordinal{'s' * (len(ordinals) > 1)} {', '.join(map(str, ordinals))})" if ordinals else ""
        return f"XLA process {process}{ranks} {diagnosis.ending(code)}"


def count_processes() -> int:
    """Return how many processes `xmp.spawn` would start, by calling it and stopping it before the first one."""
    sizes = []

    def stop(process: BaseProcess) -> None:
        sizes.append(xla_internals.pool_size(process))
        raise _Counted

    with start.temporary_start_method("fork", stop) as method, contextlib.suppress(_Counted):
        xmp.spawn(run_device, start_method=method)
    return sizes[0]


class _Counted(Exception):
    """Ends the call of `xmp.spawn` that `count_processes` makes."""


def _ordinals(status: StatusDir, process: int) -> list[int]:
    return [ordinal for ordinal, owner in status.read_all(Status.DEVICE_STARTED).items() if owner == process]
