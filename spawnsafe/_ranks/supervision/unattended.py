"""Launches with `join=False`. Their caller may never wait, so they are cleaned up at the next launch or at exit."""

from __future__ import annotations

import functools
import logging
import os
import signal
import sys
from multiprocessing import util

from spawnsafe._ranks.supervision.supervisor import Supervisor

_NEVER_JOINED = "spawnsafe: a launch that was never joined has failed: %s"
_log = logging.getLogger("spawnsafe")
_launches: set[Supervisor] = set()
os.register_at_fork(after_in_child=_launches.clear)


def add(ranks: Supervisor) -> None:
    _launches.add(ranks)
    before = util.Finalize(None, _before_exit, (ranks,), exitpriority=100)
    after = util.Finalize(None, _after_exit, (ranks,), exitpriority=-100)  # after children have been joined
    ranks.on_release += [functools.partial(_launches.discard, ranks), before.cancel, after.cancel]


def release_finished() -> None:
    for ranks in list(_launches):
        ranks.release_if_over()


def _before_exit(ranks: Supervisor) -> None:
    """multiprocessing is about to wait for the ranks, which must not be for ever."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        ranks.abort(interrupted=True)
        return
    try:
        ranks.wait(ranks.has_loaded)
    except Exception as error:
        _log.error(_NEVER_JOINED, error)


def _after_exit(ranks: Supervisor) -> None:
    ranks.release_if_over()
    # SIGTERM is how the program, or multiprocessing at exit, ends ranks that are no longer wanted.
    if ranks.pending_error is not None and ranks.cause is not None and ranks.cause.exit_code != -signal.SIGTERM:
        _log.error(_NEVER_JOINED, ranks.pending_error)
