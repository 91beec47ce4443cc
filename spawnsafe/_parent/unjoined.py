"""Launches with `join=False`. Their caller may never wait, so they are cleaned up at the next launch or at exit."""

from __future__ import annotations

import functools
import logging
import sys
from multiprocessing import util

from spawnsafe._parent import stacks
from spawnsafe._parent.supervisor import Supervisor
from spawnsafe._platform import system

_NEVER_JOINED = "spawnsafe: a launch that was never joined has failed: %s"
_log = logging.getLogger("spawnsafe")
_launches: set[Supervisor] = set()
system.after_fork_in_child(_launches.clear)


def add(launch: Supervisor) -> None:
    _launches.add(launch)
    before = util.Finalize(None, _before_children_are_joined, (launch,), exitpriority=100)
    after = util.Finalize(None, _after_children_are_joined, (launch,), exitpriority=-100)
    launch.on_release += [functools.partial(_launches.discard, launch), before.cancel, after.cancel]


def release_finished() -> None:
    for launch in list(_launches):
        launch.release_if_over()


def _before_children_are_joined(launch: Supervisor) -> None:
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


def _after_children_are_joined(launch: Supervisor) -> None:
    launch.release_if_over()
    # SIGTERM is how the program, or multiprocessing at exit, ends ranks that are no longer wanted.
    if launch.pending_error and launch.cause and launch.monitor.exit_code(launch.cause) != system.TERMINATED:
        _log.error(_NEVER_JOINED, launch.pending_error)
