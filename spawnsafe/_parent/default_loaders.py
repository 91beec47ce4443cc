"""Makes every DataLoader that has workers and no context of its own use `get_context()`."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from spawnsafe._project.modules import when_imported


def patch(module: types.ModuleType) -> Callable[[], None]:
    """Change `DataLoader.multiprocessing_context`, and return the function that undoes that."""
    stock = vars(module.DataLoader)["multiprocessing_context"]

    def chosen_or_ours(loader: Any) -> Any:
        chosen = stock.fget(loader)
        return _context() if chosen is None and loader.num_workers > 0 else chosen

    module.DataLoader.multiprocessing_context = property(chosen_or_ours, stock.fset)
    return functools.partial(setattr, module.DataLoader, "multiprocessing_context", stock)


def set_up_rank(usual_setup: Callable[[], None]) -> None:
    """Set up a rank with fork's start, whose loaders would have forked. torch is left for the script to import."""
    usual_setup()
    when_imported(["torch.utils.data.dataloader"], lambda name: patch(sys.modules[name]))


@functools.cache
def _context() -> Any:
    return sys.modules["spawnsafe"].get_context()
