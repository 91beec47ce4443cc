"""Keeps DistributedDataParallel right when the model was made in the parent.

Such a model's CPU tensors are in shared memory, so each rank would apply every update to the same weights. When DDP
wraps them, every rank but the first takes a private copy. The parent still sees the trained weights, through the first.
Tensors that DDP never wraps stay shared, as Hogwild and result tensors need.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from spawnsafe._upstream import device_internals

_patch: _DdpPatch | None = None


def install(rank: int | None, is_forked: bool = False) -> None:
    """Patch DDP in this process. Without a `rank` of a launch, the process group says who is first."""
    global _patch
    torch = sys.modules["torch"]
    _patch = _patch or _DdpPatch(torch)
    _patch.rank = rank
    if is_forked:  # its optimizers were inherited, not unpickled
        for obj in gc.get_objects():
            if issubclass(type(obj), torch.optim.Optimizer):
                _patch.optimizers[id(obj)] = obj


class _DdpPatch:
    def __init__(self, torch: Any) -> None:
        self.rank: int | None = None
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._wrapped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # DDP's parameters
        self._torch = torch
        ddp, optimizer = torch.nn.parallel.DistributedDataParallel, torch.optim.Optimizer
        stock_init, stock_setstate = ddp.__init__, optimizer.__setstate__

        @functools.wraps(stock_init)
        def init(wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(module, torch.nn.Module) and not self._is_first():
                self._unshare_module(module)
            stock_init(wrapper, module, *args, **kwargs)

        # Both unpickling and `load_state_dict` give an optimizer its state through this method.
        @functools.wraps(stock_setstate)
        def setstate(instance: Any, state: Any) -> None:
            stock_setstate(instance, state)
            self.optimizers[id(instance)] = instance
            self._unshare_state(instance)

        ddp.__init__, optimizer.__setstate__ = init, setstate

    def _is_first(self) -> bool:
        if self.rank is not None:
            return self.rank == 0
        distributed = self._torch.distributed
        return not (distributed.is_available() and distributed.is_initialized() and distributed.get_rank())

    def _unshare_module(self, module: Any) -> None:
        self._wrapped.update((id(parameter), parameter) for parameter in module.parameters())
        self._unshare([*module.parameters(), *module.buffers()])
        for optimizer in list(self.optimizers.values()):
            self._unshare_state(optimizer)

    def _unshare_state(self, optimizer: Any) -> None:
        groups = vars(optimizer).get("param_groups", ()) if self._wrapped else ()
        if any(id(parameter) in self._wrapped for group in groups for parameter in group["params"]):
            self._unshare(device_internals.leaves([list(optimizer.state.values()), groups]))

    def _unshare(self, values: Iterable[Any]) -> None:
        """Point each shared tensor at a copy of its storage. Tensors with one storage get one copy."""
        torch, copies = self._torch, {}
        for tensor in values:
            if not isinstance(tensor, torch.Tensor) or not device_internals.has_cpu_storage(tensor):
                continue
            storage = tensor.untyped_storage()
            if storage.is_shared():
                if id(storage) not in copies:
                    copies[id(storage)] = storage, storage.clone()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(copies[id(storage)][1], *layout)
