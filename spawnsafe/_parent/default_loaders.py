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

    def choose(loader: Any, context: Any) -> None:
        """A loader without workers refuses any context, and may have been given another loader's."""
        is_ours = _context.cache_info().currsize and context is _context()
        stock.fset(loader, None if is_ours and not loader.num_workers else context)

    module.DataLoader.multiprocessing_context = property(chosen_or_ours, choose)
    return functools.partial(setattr, module.DataLoader, "multiprocessing_context", stock)


def set_up_rank(usual_setup: Callable[[], None]) -> None:
    """Set up a rank with fork's start, whose loaders would have forked. torch is left for the script to import."""
    usual_setup()
    when_imported(["torch.utils.data.dataloader"], lambda name: patch(sys.modules[name]))


@functools.cache
def _context() -> Any:
    return sys.modules["spawnsafe"].get_context()
