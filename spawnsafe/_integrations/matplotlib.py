"""Matplotlib: a child with the parent's state draws with the parent's `rcParams`."""

from __future__ import annotations

import sys
from typing import Any

from spawnsafe._integrations import after_import
from spawnsafe._state import providers

# These belong to the process, which may be a notebook's.
_NOT_SENT = ("backend", "backend_fallback", "interactive")


def _capture() -> providers.Parts:
    matplotlib = sys.modules["matplotlib"]
    values = {name: value for name, value in dict.items(matplotlib.rcParams) if name not in _NOT_SENT}
    colormap = matplotlib.colormaps.get(name) if type(name := values["image.cmap"]) is str else None
    return providers.Parts(rcParams=after_import("matplotlib", _restore, (values, colormap)))


def _restore(matplotlib: Any, sent: tuple[dict[str, Any], Any]) -> None:
    values, colormap = sent
    if colormap is not None and values["image.cmap"] not in matplotlib.colormaps:
        matplotlib.colormaps.register(colormap, name=values["image.cmap"])
    matplotlib.rcParams.update({name: value for name, value in values.items() if matplotlib.rcParams[name] != value})


providers.register_parts("matplotlib", _capture)
