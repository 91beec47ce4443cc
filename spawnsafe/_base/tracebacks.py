"""Keeps spawnsafe's own frames out of the tracebacks that users read."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

_OWN = ("spawnsafe", "contextlib")


def drop_own_frames(error: E) -> E:
    """Remove our frames from the start of an exception's traceback, unless SPAWNSAFE_LOG=info asks for them."""
    if os.environ.get("SPAWNSAFE_LOG", "").strip().lower() != "info":
        entry = error.__traceback__
        while entry is not None and str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] in _OWN:
            entry = entry.tb_next
        BaseException.with_traceback(error, entry)  # a frozen dataclass would refuse an assignment
    return error


def short_traceback(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function of ours, so that its exceptions show one frame in place of all of ours below it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        __tracebackhide__ = True  # for IPython and pytest
        try:
            return function(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:
            drop_own_frames(error)
            raise error

    return call
