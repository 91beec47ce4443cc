"""Private names of the iterator of a DataLoader with workers. torchdata's iterator has the same."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

from spawnsafe._upstream import torch

# The method in which the iterator waits for a batch, with or without `pin_memory`.
WAIT_METHOD = "_get_data"


def starting_iterator() -> Any:
    """Return the iterator for which this thread is starting a worker, or None."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__init__" and "_index_queues" in frame.f_code.co_names:
            return frame.f_locals.get("self")
    return None


def workers(iterator: Any) -> list[Any]:
    """Return the Process of each worker that has been started."""
    return iterator._workers


def try_to_get(iterator: Any, seconds: float) -> tuple[bool, Any]:
    """Return whether a batch came in that time, and what the wait method would have returned for it."""
    return iterator._try_get_data(seconds)


def is_timeout(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader timed out")


def ignore_ending_workers(iterator: Any) -> None:
    """Keep torch's SIGCHLD handler from raising for this iterator's workers."""
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(iterator))


def after_worker_signal_handlers(callback: Callable[[], object]) -> None:
    """In a worker, call back once torch's loop has installed its native handlers."""
    handling = torch.utils.data._utils.signal_handling
    stock = handling._set_worker_signal_handlers
    handling._set_worker_signal_handlers = lambda: (stock(), callback())
