"""Private names of torch_xla."""

from __future__ import annotations

import contextlib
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
    import importlib

    module: Any = importlib.import_module(XLA_LAUNCHER)
    start = module.initialize_multiprocess
    module.initialize_multiprocess = lambda *args: around(lambda: start(*args))


def pool_size(worker: Any) -> int:
    """How many workers the ProcessPoolExecutor of this one has, going by the length of its queue of calls."""
    from concurrent.futures import process

    return worker._args[0]._maxsize - process.EXTRA_QUEUED_CALLS


def map_xla_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert the XLA tensors in nested lists, tuples and dictionaries. A value that has none is left as it is."""
    import torch
    from torch.utils import _pytree

    def on_device(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.device.type == "xla"

    with contextlib.suppress(RecursionError):  # a cycle
        if _pytree.tree_any(on_device, value):
            return _pytree.tree_map(lambda leaf: convert(leaf) if on_device(leaf) else leaf, value)
    return value


def xla_runtime_started() -> bool:
    xla = sys.modules.get("torch_xla")
    return xla is not None and xla._XLAC._xla_runtime_is_initialized()
