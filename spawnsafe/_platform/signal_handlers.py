"""Reads and sets Python's signal handlers, for children that are to have the project's."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import Any

get = signal.getsignal


def installed() -> dict[int, Any]:
    """Return the handlers that Python code has installed, by the signal's number."""
    handlers = {int(number): signal.getsignal(number) for number in signal.valid_signals()}
    return {
        number: each for number, each in handlers.items() if callable(each) and each is not signal.default_int_handler
    }


def install(handlers: Mapping[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)
