"""Finds out why a launch is ending, while its ranks can still be asked."""

from __future__ import annotations

import time

from spawnsafe._ranks.custody import inquiry
from spawnsafe._ranks.custody.custody import Custody
from spawnsafe._ranks.supervision import postmortem
from spawnsafe._ranks.supervision.watch import Watch
from spawnsafe._ranks.transport.failure import Failure

# How long a failed rank gets to finish exiting, and the true cause to show up behind a bystander.
_TIME_TO_SETTLE = 5.0
_TIME_TO_SETTLE_WITHOUT_EXIT = 1.0
_TIME_TO_EXPLAIN = 10.0
_TIME_TO_ANSWER = 0.5
_TIME_TO_WRITE_STACKS = 2.0


def cause(watch: Watch, failed_rank_exits: bool) -> Failure:
    def is_clear() -> bool:
        first = watch.failures()[0]
        return not first.bystander and (first.exit_code is not None or not failed_rank_exits)

    def is_explained() -> bool:
        return found.process in watch.exit_codes or found.rank in watch.board.posted("explained")

    watch.linger(_TIME_TO_SETTLE if failed_rank_exits else _TIME_TO_SETTLE_WITHOUT_EXIT, until=is_clear)
    found = watch.failures()[0]
    watch.linger(_TIME_TO_EXPLAIN, until=is_explained)
    return found


def suspicions(watch: Watch, custody: Custody) -> list[str]:
    """For a cause that only tells of a lost peer."""
    custody.signal_ranks(inquiry.SIGNAL)
    watch.linger(_TIME_TO_ANSWER)
    handling = watch.board.read_all(inquiry.HANDLING).values()
    return postmortem.suspicions(list(handling), sorted(i for i, code in watch.exit_codes.items() if code == 0))


def timeout_error(watch: Watch, custody: Custody, timeout: float) -> TimeoutError:
    running = watch.running()
    custody.signal_ranks(inquiry.SIGNAL)
    watch.linger(_TIME_TO_WRITE_STACKS, until=lambda: all(postmortem.read_stack(watch.board, i) for i in running))
    time.sleep(0.2)  # the last of them is still writing
    return TimeoutError(
        f"the launch did not finish in {timeout:g} s, and {postmortem.ranks(running)} had to be stopped.\n\n"
        f"{postmortem.grouped_stacks(watch.board, running)}"
    )
