"""Private names of torch and torch_xla that concern devices and the tensors on them."""

from __future__ import annotations

import platform
import sys
from typing import Any

from spawnsafe._upstream import torch


def is_started(device: str) -> bool:
    """True if this process already uses the device, so that putting a tensor there starts nothing."""
    parsed = torch.device(device)
    if parsed.type == "cpu":
        return True
    if not getattr(vars(sys.modules["torch"]).get(parsed.type), "is_initialized", bool)():
        return False
    return parsed.type != "cuda" or torch._C._cuda_hasPrimaryContext(parsed.index or 0)


def whole_tensor(storage: Any) -> Any:
    """Wrap all of a storage in a tensor, which is the only form in which torch shares device memory."""
    _refuse_cuda_on_windows(storage.device.type)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def try_sharing(storage: Any) -> None:
    """Raise what torch would raise on sending this device storage to another process. Nothing stays shared."""
    if storage.device.type != "cuda":
        reductions = torch.multiprocessing.reductions
        rebuild, _ = reductions.reduce_tensor(whole_tensor(storage))
        if rebuild is reductions.rebuild_tensor:  # torch has no way of its own for this device
            reductions.reduce_storage(storage)
    elif storage.nbytes():
        _refuse_cuda_on_windows("cuda")
        device, _, _, _, counter, offset, *_ = storage._share_cuda_()
        torch.TypedStorage._release_ipc_counter(counter, offset, device=device)  # as a receiver does when it is done


def _refuse_cuda_on_windows(device_type: str) -> None:
    """There, and under WSL, torch raises nothing when it shares CUDA memory, but may zero the sender's tensors."""
    if device_type == "cuda" and (sys.platform == "win32" or "microsoft" in platform.release().lower()):
        raise RuntimeError("CUDA tensors can't be shared between processes on Windows or WSL; send the tensor's cpu()")


def xla_tensors_to_host(values: list[Any]) -> list[Any]:
    """Replace the XLA tensors in a list with CPU tensors. They are computed together, in one compilation."""
    xla = sys.modules.get("torch_xla")
    if xla is None:
        return values
    positions = [index for index, value in enumerate(values) if isinstance(value, torch.Tensor)]
    tensors = [values[index].detach() for index in positions]
    if tensors:
        xla._XLAC._xla_sync_multi(tensors, devices=[], wait=True, sync_xla_data=True)
    on_host = {index: tensor.cpu() for index, tensor in zip(positions, tensors, strict=True)}
    return [on_host.get(index, value) for index, value in enumerate(values)]


def has_cpu_storage(tensor: Any) -> bool:
    """True for a dense CPU tensor that holds its own data, unlike a sparse, lazy or distributed one."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def leaves(tree: Any) -> list[Any]:
    """Return the values in nested lists, tuples and dictionaries."""
    return torch.utils._pytree.tree_leaves(tree)


def accelerator_type() -> str | None:
    """Return the type of the accelerator that torch was built for, without starting it."""
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return "cuda"
    try:
        device = torch._C._accelerator_getAccelerator()
    except RuntimeError:  # how torch 2.6 says that there is none
        return None
    return None if device is None or device.type == "cpu" else device.type
