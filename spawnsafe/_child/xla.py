"""What runs in a process that `xmp.spawn` has started. It imports torch_xla only after the script has."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable

from spawnsafe._child import failure
from spawnsafe._child import rank as ranks
from spawnsafe._ipc.protocol import Stage, Status
from spawnsafe._state import fork_hooks
from spawnsafe._upstream import xla_internals


def load_xla_process(rank: ranks.Rank) -> None:
    """Load once for all of this process's devices, and leave the runtime alone until every process has loaded."""
    rank.load()
    if not rank.wait_for_start():
        raise SystemExit(0)
    fork_hooks.run()  # before the devices' threads
    # KeyboardInterrupt would reach only this thread, which would then wait for the devices' threads for ever.
    rank.signals.exit_on_interrupt()
    xla_internals.wrap_xla_runtime_start(functools.partial(_start_runtime, rank))


def run_device(ordinal: int) -> None:
    """The function that `xmp.spawn` is given. It runs once for each device, on a thread of its own."""
    rank = ranks.current
    rank.status.write(Status.DEVICE_STARTED, ordinal, rank.index)
    try:
        rank.run(ordinal)
    except BaseException as error:
        if failure.is_clean_exit(error):
            raise  # stock waits for the others, and then raises it in the parent
        _report(rank, error, Stage.RUN, ordinal)
        raise SystemExit(1) from None  # the pool would pickle the error, which may fail
    rank.status.write(Status.DEVICE_DONE, ordinal)
    rank.report_done()


def _start_runtime(rank: ranks.Rank, start: Callable[[], None]) -> None:
    """Report a runtime that fails to start. The pool would first wait for the other processes, which wait for this."""
    try:
        start()
    except Exception as error:
        _report(rank, error, Stage.START, rank.index)
        raise


def _report(rank: ranks.Rank, error: BaseException, stage: Stage, ordinal: int) -> None:
    # The parent answers a report by stopping this process, which would lose the failed rank's last output.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    rank.report_failure(error, stage, ordinal)
