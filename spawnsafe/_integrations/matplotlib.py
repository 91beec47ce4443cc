"""Matplotlib: a child with the parent's state draws with the parent's `rcParams`."""

from __future__ import annotations

import sys
from typing import Any

from spawnsafe._integrations import after_import
from spawnsafe._state import providers

# These belong to the process, which may be a notebook's.
_NOT_SENT = ("backend", "backend_fallback", "interactive")


def _capture() -> providers.Parts:
    values = {name: value for name, value in dict.items(sys.modules["matplotlib"].rcParams) if name not in _NOT_SENT}
    return providers.Parts(rcParams=after_import("matplotlib", _restore, values))


def _restore(matplotlib: Any, values: dict[str, Any]) -> None:
    matplotlib.rcParams.update({name: value for name, value in values.items() if matplotlib.rcParams[name] != value})


providers.register_parts("matplotlib", _capture)
