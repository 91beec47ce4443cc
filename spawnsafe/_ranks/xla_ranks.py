"""Ranks started by `xmp.spawn`: a pool with a process for each chip, and a thread for each device."""

from __future__ import annotations

import threading
from concurrent.futures.process import BrokenProcessPool

import torch_xla.distributed.xla_multiprocessing as xmp

from spawnsafe._ranks import entry, postmortem
from spawnsafe._ranks.failure import Failure, Stage
from spawnsafe._ranks.shipment import Shipment
from spawnsafe._ranks.supervisor import Supervisor


class XlaRanks(Supervisor):
    arrive = staticmethod(entry.Rank.arrive)
    settling_time = 0.0  # a worker doesn't exit when one of its devices fails
    _stock_error: BaseException | None = None
    _returned = False

    def _launch(self) -> None:
        # `xmp.spawn` blocks until every device returns, even after a failure, so it gets a thread.
        self._caller = threading.Thread(target=self._call_stock, name="spawnsafe-xla", daemon=True)
        self._caller.start()
        # A warm helper is ours only until this returns, and the pool starts all its workers together.
        self._linger_for_workers()

    def _linger_for_workers(self) -> None:
        while not self.popens and self._caller.is_alive():
            self._caller.join(0.005)

    def _call_stock(self) -> None:
        try:
            with self._start_method() as method:
                xmp.spawn(entry.run_device, start_method=method)
        except BaseException as error:
            self._stock_error = error
        finally:
            if isinstance(self._orders.cargo, Shipment):
                self._orders.cargo.close()
            self._returned = True
            self.board.ring()

    def _poll(self) -> None:
        returned = self._returned
        super()._poll()
        if self._logs:
            self._logs.start()
        if returned and self._stock_error is not None and not self._failures:
            # Such as a runtime that would not start, or a rank's `sys.exit(0)`.
            self._error, self._stock_error = self._stock_error, None
        self._over = returned

    def is_over(self) -> bool:
        return self._over

    def _has_loaded(self) -> bool:
        return self._over or bool(self.board.posted("loaded"))

    def release(self) -> None:
        if hasattr(self, "_caller"):
            self._caller.join(5)
        super().release()

    def _error_for(self, cause: Failure, original: BaseException | None) -> BaseException:
        if original is not None:
            error = original
        elif cause.text:
            error = RuntimeError(f"an exception that can't be sent was raised:\n{cause.text}")
        else:
            return BrokenProcessPool(f"XLA process {cause.process} {postmortem.ending(cause.exit_code or 0)}")
        where = f"the rank with ordinal {cause.rank}" if cause.stage is Stage.RUN else f"XLA process {cause.process}"
        postmortem.add_notes(error, [f"Raised in {where}."])
        return error
