"""Ranks started by `xmp.spawn`: a pool with a process for each chip, and a thread for each device."""

from __future__ import annotations

import signal
import threading
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Any

import torch_xla.distributed.xla_multiprocessing as xmp

from spawnsafe._ranks.inside import xla_entry
from spawnsafe._ranks.supervision import postmortem
from spawnsafe._ranks.supervision.supervisor import Supervisor
from spawnsafe._ranks.transport.failure import Failure, Stage
from spawnsafe._upstream import xla_internals


class XlaRanks(Supervisor):
    arrive = staticmethod(xla_entry.arrive)
    failed_rank_exits = False  # a worker stays when one of its devices fails

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # `xmp.spawn` blocks until every device returns, even after a failure, so it gets a thread.
        # Not a daemon, because the threads of a forked rank would inherit that.
        self._caller = threading.Thread(target=self._call_stock, name="spawnsafe-xla", daemon=False)
        self._starting = threading.Lock()
        self._pool_size: int | None = None
        self._stock_error: BaseException | None = None
        self._returned = self._over = False

    def _launch(self) -> None:
        self._caller.start()
        while len(self.watch.popens) != self._pool_size and self._caller.is_alive():
            self._caller.join(0.005)
        self._close_shipment()

    def _call_stock(self) -> None:
        try:
            with self._own_start_method() as method:
                xmp.spawn(xla_entry.run_device, start_method=method)
        except BaseException as error:
            self._stock_error = error
        finally:
            self._returned = True
            self.board.ring()

    def _start_process(self, process: BaseProcess) -> Any:
        with self._starting:
            self._pool_size = xla_internals.pool_size(process)
            return super()._start_process(process)

    def _stop(self, *args: Any, **kwargs: Any) -> None:
        with self._starting:  # a worker that is being started now must be among those stopped
            self._stopping = True
        super()._stop(*args, **kwargs)

    def _poll(self) -> None:
        returned = self._returned
        super()._poll()
        if returned and self._stock_error is not None and not self.watch.failures():
            # Such as a pool that would not start, or a rank's `sys.exit(0)`.
            self.pending_error, self._stock_error = self._stock_error, None
        self._over = returned

    def is_over(self) -> bool:
        return self._over

    def has_loaded(self) -> bool:
        return self._over or len(self.board.posted("loaded")) == self._pool_size

    def release(self) -> None:
        if self._caller.is_alive():
            self._caller.join(5)
        self._close_shipment()
        super().release()

    def _error_for(self, cause: Failure, original: BaseException | None) -> BaseException:
        if original is not None:
            error = original
        elif cause.text:
            error = RuntimeError(f"an exception that can't be sent was raised:\n{cause.text}")
        else:
            return BrokenProcessPool(self._ending(cause))
        where = f"the rank with ordinal {cause.rank}" if cause.stage is Stage.RUN else f"XLA process {cause.process}"
        postmortem.add_notes(error, [f"Raised in {where}."])
        return error

    def _ending(self, cause: Failure) -> str:
        process, code = cause.process, cause.exit_code or 0
        if code == -signal.SIGTERM:  # the pool's answer to a worker that has left, even with exit code 0
            process, code = next((pair for pair in self.watch.exit_codes.items() if pair[1] == 0), (process, code))
        ordinals = [str(ordinal) for ordinal, owner in self.board.read_all("device").items() if owner == process]
        ranks = f" (ordinal{'s' * (len(ordinals) > 1)} {', '.join(ordinals)})" if ordinals else ""
        return f"XLA process {process}{ranks} {postmortem.ending(code)}"
