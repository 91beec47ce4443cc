"""Makes a forked rank start and end as a spawned one would."""

from __future__ import annotations

import contextlib
import gc
import io
import logging
import sys
from collections.abc import Iterator
from typing import Any

from spawnsafe._platform import linux
from spawnsafe._upstream import python_internals, torch_internals


def reseed() -> None:
    """`random` reseeds itself in a child; torch and numpy would give every rank the same numbers."""
    if "torch" in sys.modules:
        sys.modules["torch"].seed()  # this also replaces a seed that is waiting for a device to start
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


@contextlib.contextmanager
def as_if_spawned(tensors: list[Any]) -> Iterator[None]:
    gc.freeze()  # from here on the collector lists only this process's own objects
    python_internals.forget_exit_handlers()
    python_internals.disown_finalizers()
    linux.reset_signal_handlers()
    reseed()
    modes = _default_torch_modes()
    for tensor in tensors:
        if tensor.is_leaf and tensor.requires_grad:
            tensor.grad = None  # a gradient is never sent
    try:
        yield
    finally:
        python_internals.run_exit_handlers()
        _close_own_files()
        linux.flush_native_output()
        del modes


def _default_torch_modes() -> object:
    import torch

    guard = torch_internals.leave_inference_mode() if torch.is_inference_mode_enabled() else None
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_anomaly_enabled(False)
    for device in ("cpu", "cuda"):
        torch.set_autocast_enabled(device, False)
    if torch.are_deterministic_algorithms_enabled():  # the setter imports the compiler, which takes seconds
        torch.use_deterministic_algorithms(False)
    return guard


def _close_own_files() -> None:
    """A forked child leaves through `os._exit`, which would lose whatever is still in a buffer."""
    standard = (sys.stdin, sys.stdout, sys.stderr)
    own = [obj for obj in gc.get_objects() if issubclass(type(obj), logging.Handler | io.IOBase)]
    layers = (logging.Handler, io.TextIOBase, io.BufferedIOBase, object)
    # From the outside in, and a layer written in Python, such as gzip, before the native one below it.
    own.sort(key=lambda obj: ([isinstance(obj, layer) for layer in layers].index(True), type(obj).__module__ == "_io"))
    for obj in own:
        with contextlib.suppress(Exception):
            obj.flush() if any(obj is stream for stream in standard) else obj.close()
