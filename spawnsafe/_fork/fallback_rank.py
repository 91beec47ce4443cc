"""Makes a rank of the fork fallback start and end as a spawned one would."""

from __future__ import annotations

import contextlib
import gc
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from spawnsafe._base.options import Inherit, pass_on
from spawnsafe._fork import import_state
from spawnsafe._fork.child import close_own_files, reseed
from spawnsafe._platform import linux, signal_handlers
from spawnsafe._state import settings
from spawnsafe._upstream import python_internals, torch_internals


@dataclass(frozen=True)
class Fallback:
    """What the ranks of the fork fallback need in order to behave as spawned ones."""

    shared_tensors: list[Any]
    inherit: Inherit
    # By rank. There are none if importing the script can't have set anything.
    import_states: dict[int, import_state.ImportState]
    # `random` reseeds itself in a forked child, and with `inherit` a rank continues the parent's stream.
    python_stream: Any = field(default_factory=random.getstate)

    @contextlib.contextmanager
    def as_if_spawned(self, index: int) -> Iterator[None]:
        gc.freeze()  # from here on the collector lists only this process's own objects
        python_internals.forget_exit_handlers()
        python_internals.disown_finalizers()
        pass_on(self.inherit)
        outside_inference_mode = _leave_blocks()
        self._set_state(self.import_states.get(index))
        for tensor in self.shared_tensors:
            if tensor.is_leaf and tensor.requires_grad:
                tensor.grad = None  # a gradient is never sent
        try:
            yield
        finally:
            python_internals.run_exit_handlers()
            close_own_files()
            linux.flush_native_output()
            del outside_inference_mode

    def _set_state(self, imported: import_state.ImportState | None) -> None:
        handlers = signal_handlers.installed()
        linux.reset_signal_handlers()
        if imported:
            import_state.restore_handlers(imported, handlers)
        if self.inherit:
            return random.setstate(self.python_stream)
        reseed()
        settings.reset_torch()
        return import_state.restore_settings(imported) if imported else None


def _leave_blocks() -> object:
    """Leave the parent's `inference_mode` and `autocast` blocks. Return a guard that must be kept."""
    import torch

    grad_mode = torch.is_grad_enabled()
    guard = torch_internals.leave_inference_mode() if torch.is_inference_mode_enabled() else None
    torch.set_grad_enabled(grad_mode)
    for device in ("cpu", "cuda"):
        torch.set_autocast_enabled(device, False)
    return guard
