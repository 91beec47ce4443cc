"""What runs in a process that `xmp.spawn` has started. It imports torch_xla only after the script has."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
from collections.abc import Callable
from typing import Any

from spawnsafe._ranks.inside import entry
from spawnsafe._ranks.transport import failure
from spawnsafe._ranks.transport.failure import Stage
from spawnsafe._upstream import xla_internals


def arrive(rank: entry.Rank) -> None:
    """Load once for all of this process's devices, and leave the runtime alone until every process has."""
    rank.arrive()
    if not rank.board.wait_at_gate():
        raise SystemExit(0)
    # KeyboardInterrupt would reach only this thread, which would then wait for the devices' threads for ever.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if rank.orders.keep_results:
        rank.job = rank.job._replace(fn=functools.partial(_result_on_host, rank.job.fn))
    xla_internals.wrap_xla_runtime_start(functools.partial(_start_runtime, rank))


def _start_runtime(rank: entry.Rank, start: Callable[[], None]) -> None:
    """The other processes wait for this one's runtime, and the pool would wait for them before it said why."""
    try:
        start()
    except Exception as error:
        _report(rank, error, Stage.START, rank.index)
        raise


def run_device(ordinal: int) -> None:
    """The function that `xmp.spawn` is given. It runs once for each device, on a thread of its own."""
    rank = entry.current
    rank.board.post("device", ordinal, rank.index)
    try:
        rank.run(ordinal)
    except BaseException as error:
        if failure.is_clean_exit(error):
            raise  # stock waits for the others, and then raises it in the parent
        _report(rank, error, Stage.RUN, ordinal)
        raise SystemExit(1) from None  # the pool would pickle the error, which may fail
    rank.report_done()


def _report(rank: entry.Rank, error: BaseException, stage: Stage, ordinal: int) -> None:
    # The parent answers a report by stopping this process, which would lose the failed rank's last output.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    rank.report(error, stage, ordinal)


def _result_on_host(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An XLA tensor would start the runtime in the parent, which could then never launch again."""
    return xla_internals.map_xla_tensors(lambda tensor: tensor.detach().cpu(), fn(*args, **kwargs))
