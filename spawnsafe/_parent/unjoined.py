"""Launches with `join=False`. Their caller may never wait, so they are cleaned up at the next launch or at exit."""

from __future__ import annotations

import functools
import logging
import sys
from multiprocessing import util

from torch.multiprocessing.spawn import ProcessContext

from spawnsafe._base.tracebacks import short_traceback
from spawnsafe._parent import stacks
from spawnsafe._parent.torch_supervisor import TorchSupervisor
from spawnsafe._platform import system
from spawnsafe._report import findings
from spawnsafe._report.report import Report, warn

_NEVER_JOINED = "spawnsafe: a launch that was never joined has failed: %s"
_log = logging.getLogger("spawnsafe")
_launches: set[TorchSupervisor] = set()
system.after_fork_in_child(_launches.clear)


class UnjoinedContext(ProcessContext):
    """What `join=False` gives the caller."""

    def __init__(self, launch: TorchSupervisor) -> None:
        super().__init__(launch.stock_context.processes, launch.stock_context.error_files)
        self._launch, self._has_warned, launch.is_joined_later = launch, False, True
        _launches.add(launch)
        before = util.Finalize(None, _before_children_are_joined, (launch,), exitpriority=100)
        after = util.Finalize(None, _after_children_are_joined, (launch,), exitpriority=-100)
        launch.on_release += [functools.partial(_launches.discard, launch), before.cancel, after.cancel]

    @short_traceback
    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until a rank ends, and return whether all have, as torch's does."""
        launch, monitor = self._launch, self._launch.monitor
        joined = len(self.processes) - len(self.sentinels)
        try:
            launch.wait(lambda: launch.is_over() or len(monitor.exit_codes) > joined, timeout, grace_period)
        finally:
            for index in monitor.exit_codes:
                self.sentinels.pop(monitor.popens[index].sentinel, None)
        left_out = []
        if not self._has_warned and launch.has_loaded():
            self._has_warned, left_out = True, launch.load_remarks()
        if launch.is_over():
            launch.release()
        warn(Report(warnings=findings.left_out(left_out)))
        return launch.is_over()


def release_finished() -> None:
    for launch in list(_launches):
        launch.release_if_over()


def _before_children_are_joined(launch: TorchSupervisor) -> None:
    """At exit, make sure that multiprocessing's wait for the ranks is not for ever."""
    if isinstance(interrupt := getattr(sys, "last_value", None), KeyboardInterrupt):
        if not hasattr(interrupt, "__notes__"):  # it came while the program was not in `join`
            stacks.say("interrupted", stacks.of_launch(launch.monitor))
        launch.abort(interrupted=True)
        return
    try:
        launch.wait(launch.has_loaded)
    except Exception as error:
        _log.error(_NEVER_JOINED, error)


def _after_children_are_joined(launch: TorchSupervisor) -> None:
    launch.release_if_over()
    # SIGTERM is how the program, or multiprocessing at exit, ends ranks that are no longer wanted.
    if launch.pending_error and launch.cause and launch.monitor.exit_code(launch.cause) != system.TERMINATED:
        _log.error(_NEVER_JOINED, launch.pending_error)
