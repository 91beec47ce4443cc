"""A progress bar goes on in a child as that child's own bar, on its own stream. The parent's does not move."""

from __future__ import annotations

from typing import Any

import tqdm

from spawnsafe._base.inspection import pickles_itself
from spawnsafe._pickling import registry
from spawnsafe._pickling.converter import Converter, Reduction, then

# What draws the bar in the parent: a stream and a line on its screen, or the widgets of a notebook.
_DRAWING = ("fp", "sp", "pos", "gui", "container", "disp", "displayed")


def _bar(bar: Any, converter: Converter) -> Reduction:
    if not converter.destination.is_child or "fp" not in vars(bar) or pickles_itself(type(bar)):
        return NotImplemented
    state = {name: value for name, value in vars(bar).items() if name not in _DRAWING}
    if "container" in vars(bar):  # a widget, which would move under the cell that made it
        return then(_new_bar, (tqdm.tqdm, None, bar.disable), _continue, {**state, "ncols": None})
    file = getattr(bar.fp, "_wrapped", bar.fp)
    return then(_new_bar, (type(bar), file, bar.disable), _continue, state)


def _new_bar(cls: Any, file: Any, disable: bool) -> Any:
    bar = cls.__new__(cls)
    tqdm.tqdm.__init__(bar, file=file, delay=1, disable=disable)  # the delay keeps it from being drawn now
    return bar


def _continue(bar: Any, state: dict[str, Any]) -> None:
    """Take on the state, so that the bar is drawn at its next update, and never if the child doesn't use it."""
    vars(bar).update(state)
    if not bar.disable:
        bar.last_print_t = bar.start_t - bar.mininterval - 1


registry.register_conversion(tqdm.tqdm, _bar, subclasses=True)
