"""Private names of torch_xla."""

from __future__ import annotations

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

# `xmp.spawn` looks `spawn(fn, nprocs, start_method, args)` up in this module at each call.
XLA_LAUNCHER = "torch_xla._internal.pjrt"


def xla_launcher() -> types.ModuleType | None:
    """That module, if it is loaded and starts its processes in the way that we know."""
    module = sys.modules.get(XLA_LAUNCHER)
    uses = getattr(getattr(getattr(module, "run_multiprocess", None), "__code__", None), "co_names", ())
    needs = {"ProcessPoolExecutor", "get_context", "initialize_multiprocess", "_xla_runtime_is_initialized"}
    return module if needs.issubset(uses) else None


def wrap_xla_runtime_start(around: Callable[[Callable[[], None]], None]) -> None:
    """In a worker: have `around(start)` start the runtime. The task names that function, so it finds ours."""
    module: Any = importlib.import_module(XLA_LAUNCHER)
    start = module.initialize_multiprocess
    module.initialize_multiprocess = lambda *args: around(lambda: start(*args))


def pool_size(worker: Any) -> int:
    """How many workers the ProcessPoolExecutor of this one has, going by the length of its queue of calls."""
    from concurrent.futures import process

    return worker._args[0]._maxsize - process.EXTRA_QUEUED_CALLS


def xla_runtime_started() -> bool:
    xla = sys.modules.get("torch_xla")
    return xla is not None and xla._XLAC._xla_runtime_is_initialized()
