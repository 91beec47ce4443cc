"""Lightning's and Fabric's launcher under the opt-in, in both `lightning` and the stand-alone packages.

`ddp_spawn` is allowed in a notebook, and `ddp_notebook` spawns if its fork would fail.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spawnsafe._optin.patches import Patches


def patch(patches: Patches, module: types.ModuleType) -> None:
    cls: Any = getattr(module, "_MultiProcessingLauncher", object)
    stock: Any = vars(cls).get("launch")
    names = getattr(getattr(inspect.unwrap(stock), "__code__", None), "co_names", ())
    if not {"_start_method", "start_processes"} <= set(names) or "is_interactive_compatible" not in vars(cls):
        patches.leave_alone(module.__name__.partition(".")[0])
        return

    @functools.wraps(stock)
    def launch(launcher: Any, *args: Any, **kwargs: Any) -> Any:
        from spawnsafe._parent import fork_substitute

        method = launcher._start_method
        if not (fork_substitute.fork_would_fail() if method == "fork" else _is_interactive()):
            return stock(launcher, *args, **kwargs)
        launcher._start_method = "spawn"
        try:
            with fork_substitute.spawning_as_fork():
                return stock(launcher, *args, **kwargs)
        finally:
            launcher._start_method = method

    patches.replace_attribute(cls, "launch", launch)
    patches.replace_attribute(cls, "is_interactive_compatible", True)


def _is_interactive() -> bool:
    """True where Lightning itself would refuse to spawn."""
    return hasattr(sys, "ps1") or bool(sys.flags.interactive)
