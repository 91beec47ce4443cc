"""What runs in a process that torch's launcher has started."""

from __future__ import annotations

import signal
from typing import Any

from spawnsafe._ranks.inside import entry
from spawnsafe._ranks.transport.failure import Stage
from spawnsafe._upstream import torch_internals

_interrupt_handler: list[Any] = []


def arrive(rank: entry.Rank) -> None:
    rank.arrive()
    # torch is about to ask for SIGINT when the starting thread ends. `run_rank` takes that back.
    if signal.getsignal(signal.SIGINT) is not None:
        _interrupt_handler.append(signal.signal(signal.SIGINT, signal.SIG_IGN))


def run_rank(index: int) -> None:
    """The function that torch's launcher is given."""
    rank = entry.current
    torch_internals.cancel_parent_death_signal()
    if _interrupt_handler:
        signal.signal(signal.SIGINT, _interrupt_handler.pop())
    with rank.reporting(Stage.RUN):
        if not rank.orders.trial and (not rank.orders.barrier or rank.board.wait_at_gate()):
            rank.run(index)
    rank.report_done()
